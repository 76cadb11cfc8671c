// The narrow steps of a recursive LU with partial pivoting. A leaf has up to WIDTH columns, and
// each of a block's THREADS keeps ROWS of its rows in registers.
#include "scalar.cuh"

typedef unsigned long long Bits;
typedef ScalarOver<double> Wide;
constexpr int WARPS = THREADS / 32, PIECES = WIDTH * sizeof(Scalar) / sizeof(Bits);
constexpr unsigned NOWHERE = 0xffffff;

// CuPy compiles with subnormal floats flushed to zero, which would spoil a matrix of tiny entries.
// These instructions keep them.
__device__ inline double widened(double x) { return x; }
__device__ inline double widened(float x) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
  return wide;
}
template <class R>
__device__ Complex<double> widened(Complex<R> z) {
  return {widened(z.re), widened(z.im)};
}

// z - l * u
__device__ inline double eliminated(double z, double l, double u) { return fma(-l, u, z); }
__device__ inline float eliminated(float z, float l, float u) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(z) : "f"(-l), "f"(u));
  return z;
}
template <class R>
__device__ Complex<R> eliminated(Complex<R> z, Complex<R> l, Complex<R> u) {
  return {eliminated(eliminated(z.re, -l.im, u.im), l.re, u.re),
          eliminated(eliminated(z.im, l.im, u.re), l.re, u.im)};
}

// A possible pivot. Its size is compared as an integer, so that NaN wins and reaches the diagonal.
struct Candidate {
  Bits size = 0;
  unsigned row = NOWHERE;
  __device__ bool beats(Candidate other) const {
    return size > other.size || (size == other.size && row < other.row);
  }
};

__device__ inline bool is_largest(unsigned x) {
#if __CUDA_ARCH__ >= 800
  return x == __reduce_max_sync(WHOLE_WARP, x);
#else
  return x == across_warp(x, [](unsigned y, unsigned z) { return max(y, z); });
#endif
}

__device__ inline int best_lane(Candidate own) {
  bool leads = is_largest(own.size >> 32);
  leads &= is_largest(leads ? unsigned(own.size) : 0);
  return __ffs(__ballot_sync(WHOLE_WARP, is_largest(leads ? ~own.row : 0))) - 1;
}

// Blocks pass 64 bits and a row number in two words. Each word is stored atomically and carries the
// column's tag, so a reader knows without a fence that it has arrived.
struct alignas(16) Message {
  Bits high, low;
  __device__ void send(Bits bits, unsigned row, unsigned tag) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(this),
                 "l"(bits >> 32 << 32 | row << 8 | tag), "l"(bits << 32 | tag)
                 : "memory");
  }
  __device__ bool receive(unsigned tag, Bits& bits, unsigned& row) const {
    Bits x, y;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(x), "=l"(y)
                 : "l"(this)
                 : "memory");
    bits = x >> 32 << 32 | y >> 32, row = unsigned(x) >> 8;
    return (x & 255) == tag && (y & 255) == tag;
  }
};

// Two of these take turns, since no block can get more than one column ahead of another.
struct Mailbox {
  Message candidates[MOST_BLOCKS], rows[MOST_BLOCKS][32];
};

// A warp offers its block's candidate and that row, a piece in each lane, and gets the best of all.
__device__ void agree(Mailbox& mail, unsigned tag, int lane, Candidate& best, Bits& piece) {
  if (lane == 0) mail.candidates[blockIdx.x].send(best.size, best.row, tag);
  mail.rows[blockIdx.x][lane].send(piece, 0, tag);
  Candidate others[MOST_BLOCKS / 32];
  bool arrived;
  do {
    arrived = true;
    UNROLLED(i, MOST_BLOCKS / 32) {
      const unsigned block = min(32 * i + lane, gridDim.x - 1);
      arrived &= mail.candidates[block].receive(tag, others[i].size, others[i].row);
    }
  } while (!__all_sync(WHOLE_WARP, arrived));
  unsigned owner = blockIdx.x, unused;
  UNROLLED(i, MOST_BLOCKS / 32) {
    if (others[i].beats(best)) best = others[i], owner = min(32 * i + lane, gridDim.x - 1);
  }
  const int winner = best_lane(best);
  best.row = from_lane(best.row, winner), owner = from_lane(owner, winner);
  while (!__all_sync(WHOLE_WARP, mail.rows[owner][lane].receive(tag, piece, unused))) continue;
}

union alignas(16) Row {
  Scalar entries[WIDTH];
  Bits pieces[PIECES];
};

// Factors `count` columns from the diagonal entry `first` down. All blocks must run at once.
// A swap only exchanges two row numbers. The registers rotate by one for each column, so that the
// current column is always the first.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    factor_leaf(Scalar* a, Index lda, Index first, Index count, Index* pivots, Index height,
                Mailbox* mail) {
  __shared__ Row offered[WARPS], u;
  __shared__ Bits sizes[WARPS];
  __shared__ unsigned rows[WARPS], pivot;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Scalar x[ROWS][WIDTH];
  unsigned place[ROWS];
  a += first * lda;
  UNROLLED(r, ROWS) {
    const unsigned row = first + (blockIdx.x * ROWS + r) * THREADS + threadIdx.x;
    place[r] = row < height ? row : NOWHERE;
    UNROLLED(k, WIDTH) x[r][k] = row < height && k < count ? a[row + k * lda] : Scalar(0);
  }

#pragma unroll 1
  for (unsigned j = first; j < first + count; ++j) {
    Candidate best;
    UNROLLED(r, ROWS) {
      const Candidate own{Bits(__double_as_longlong(magnitude(widened(x[r][0])))), place[r]};
      if (place[r] >= j && place[r] != NOWHERE && own.beats(best)) best = own;
    }
    if (lane == best_lane(best)) {
      sizes[warp] = best.size, rows[warp] = best.row;
      UNROLLED(r, ROWS) {
        if (place[r] == best.row)
          UNROLLED(k, WIDTH) offered[warp].entries[k] = x[r][k];
      }
    }
    __syncthreads();
    if (warp == 0) {
      const int winner = best_lane({sizes[lane % WARPS], rows[lane % WARPS]});
      Bits piece = offered[winner].pieces[lane % PIECES];
      best = {sizes[winner], rows[winner]};
      if (gridDim.x > 1) agree(mail[j % 2], (j + 1) % 256, lane, best, piece);
      if (lane < PIECES) u.pieces[lane] = piece;
      __syncwarp();
      // The finished columns have rotated to the end, and must not change.
      if (lane < WIDTH && lane + j - first >= WIDTH) u.entries[lane] = Scalar(0);
      if (lane == 0) pivot = best.row;
      if (lane == 0 && blockIdx.x == 0) pivots[j] = best.row;
    }
    __syncthreads();

    // The scale keeps the reciprocal of a pivot near either end of the range normal.
    const Wide divisor = widened(u.entries[0]);
    const double size = magnitude(divisor);
    const double scale = size < 0x1p-900 ? 0x1p100 : size > 0x1p900 ? 0x1p-100 : 1;
    const Wide inverse = size == 0 ? Wide(0) : reciprocal(divisor * scale);
    UNROLLED(r, ROWS) {
      place[r] = place[r] == pivot ? j : place[r] == j ? pivot : place[r];
      const Scalar head = x[r][0];
      const Scalar l = place[r] > j ? Scalar(widened(head) * scale * inverse) : Scalar(0);
      UNROLLED(k, WIDTH - 1) x[r][k] = eliminated(x[r][k + 1], l, u.entries[k + 1]);
      x[r][WIDTH - 1] = place[r] > j ? l : head;
    }
  }

  UNROLLED(k, WIDTH) {
    const int column = (k + count) % WIDTH;
    UNROLLED(r, ROWS)
      if (column < count && place[r] != NOWHERE) a[place[r] + column * lda] = x[r][k];
  }
}

// Makes a leaf's swaps in the `others` columns beside it, with a warp for each column.
extern "C" __global__ void swap_beside(Scalar* a, Index lda, Index first, Index count,
                                       const Index* pivots, Index others) {
  const int lane = threadIdx.x % 32;
  const Index column = Index(blockIdx.x) * WARPS + threadIdx.x / 32;
  if (column >= others) return;
  a += (column < first ? column : column + count) * lda;
  // Each lane fills the two rows of one swap. Undoing all swaps tells where their entries start.
  const int own = first + min(lane, int(count) - 1), targets[2] = {own, int(pivots[own])};
  int sources[2] = {targets[0], targets[1]};
  for (int i = count - 1; i >= 0; --i) {
    const int one = first + i, other = from_lane(targets[1], i);
    for (int& row : sources) row = row == one ? other : row == other ? one : row;
  }
  const Scalar entries[2] = {a[sources[0]], a[sources[1]]};
  __syncwarp();
  UNROLLED(i, 2)
    if (sources[i] != targets[i]) a[targets[i]] = entries[i];
}

// b = L^-1 b for a unit lower triangle of up to MOST_SOLVED rows, with a warp for each column.
extern "C" __global__ void solve_unit_lower(const Scalar* __restrict__ l, Scalar* __restrict__ b,
                                            Index lda, Index rows, Index columns) {
  __shared__ Scalar solved[WARPS][MOST_SOLVED];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Index column = Index(blockIdx.x) * WARPS + warp;
  if (column >= columns) return;
  b += column * lda;
  for (int top = 0; top < rows; top += 32) {
    const int row = min(top + lane, int(rows) - 1);
    Scalar x = b[row], part[32];
    for (int left = 0; left <= top; left += 32) {
      UNROLLED(k, 32) part[k] = l[row + min(left + k, int(rows) - 1) * lda];
      if (left < top)
        UNROLLED(k, 32) x = eliminated(x, part[k], solved[warp][left + k]);
    }
    UNROLLED(k, 31) {
      const Scalar known = from_lane(x, k);
      if (lane > k) x = eliminated(x, part[k], known);
    }
    solved[warp][top + lane] = x;
    if (top + lane < rows) b[row] = x;
    __syncwarp();
  }
}
