// The narrow steps of a recursive LU with partial pivoting. A leaf has up to WIDTH columns, and
// each of a block's THREADS keeps ROWS of its rows in registers.
#include "scalar.cuh"

typedef unsigned long long Bits;
constexpr int WARPS = THREADS / 32, PIECES = WIDTH * sizeof(Scalar) / sizeof(Bits);
constexpr unsigned NOWHERE = 0xffffff;

// z - l * u. CuPy compiles with subnormal floats flushed to zero, which would spoil a matrix of
// tiny entries. This instruction keeps them, so all arithmetic on entries goes through it.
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

__device__ inline Real scaled(Real x, Real scale) { return eliminated(Real(0), -scale, x); }
__device__ inline Complex<Real> scaled(Complex<Real> z, Real scale) {
  return {scaled(z.re, scale), scaled(z.im, scale)};
}

// The bits of |re| + |im|. They are compared as integers, so NaN wins and reaches the diagonal.
__device__ inline Bits size_of(double x) { return __double_as_longlong(fabs(x)); }
__device__ inline Bits size_of(float x) { return Bits(__float_as_uint(x) & 0x7fffffff) << 32; }
__device__ inline Bits size_of(Complex<Real> z) {
  const Bits plus = size_of(eliminated(z.re, Real(-1), z.im));
  return max(plus, size_of(eliminated(z.re, Real(1), z.im)));
}

// A factor that keeps the reciprocal normal, for a pivot near either end of the range.
__device__ inline Real scale_for(Bits size) {
  const unsigned eighth_of_range = size >> 60;
  return eighth_of_range == 0 ? 0x1p60 : eighth_of_range == 7 ? 0x1p-60 : 1;
}

struct Candidate {
  Bits size = 0;
  unsigned row = NOWHERE;
  // Takes the place of a smaller or a later candidate if `allowed`, without a branch.
  __device__ bool replaces(Candidate& best, bool allowed = true) const {
    const bool wins = allowed & ((size > best.size) | ((size == best.size) & (row < best.row)));
    best = {wins ? size : best.size, wins ? row : best.row};
    return wins;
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
  if (sizeof(Real) == 8) leads &= is_largest(leads ? unsigned(own.size) : 0);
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

// A warp has sent its block's candidate. It adds that row, a piece from each lane, and gets the
// best of all the blocks.
__device__ void agree(Mailbox& mail, unsigned tag, int lane, Candidate& best, Bits& piece) {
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
    owner = others[i].replaces(best) ? min(32 * i + lane, gridDim.x - 1) : owner;
  }
  const int winner = best_lane(best);
  best = {from_lane(best.size, winner), from_lane(best.row, winner)};
  owner = from_lane(owner, winner);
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
  __shared__ Row u;
  __shared__ Bits sizes[WARPS], pivot_size;
  __shared__ unsigned rows[WARPS], pivot_row;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Scalar x[ROWS][WIDTH];
  unsigned place[ROWS];
  a += first * lda;
  UNROLLED(r, ROWS) {
    const unsigned row = first + (blockIdx.x * ROWS + r) * THREADS + threadIdx.x;
    place[r] = row < height ? row : NOWHERE;
    UNROLLED(k, WIDTH) x[r][k] = row < height && k < count ? a[row + k * lda] : Scalar(0);
  }

  const auto nominate = [&](unsigned j) {
    Candidate best;
    UNROLLED(r, ROWS) {
      const Candidate own{size_of(x[r][0]), place[r]};
      own.replaces(best, (place[r] >= j) & (place[r] != NOWHERE));
    }
    if (lane == best_lane(best)) sizes[warp] = best.size, rows[warp] = best.row;
  };

  nominate(first);
#pragma unroll 1
  for (unsigned j = first; j < first + count; ++j) {
    __syncthreads();
    // The warp with the block's best row speaks for it, and prepares that row while the others'
    // candidates travel.
    if (warp == best_lane({sizes[lane % WARPS], rows[lane % WARPS]})) {
      Candidate best{sizes[warp], rows[warp]};
      const unsigned tag = (j + 1) % 256;
      if (lane == 0) mail[j % 2].candidates[blockIdx.x].send(best.size, best.row, tag);
      UNROLLED(r, ROWS) {
        if (place[r] == best.row)
          UNROLLED(k, WIDTH) u.entries[k] = x[r][k];
      }
      __syncwarp();
      // The pivot makes way for its reciprocal. The finished columns, at the end, must not change.
      const Scalar inverse = reciprocal(scaled(u.entries[0], scale_for(best.size)));
      __syncwarp();
      if (lane == 0 || (lane < WIDTH && lane + j - first >= WIDTH))
        u.entries[lane] = lane == 0 && best.size ? inverse : Scalar(0);
      __syncwarp();
      if (gridDim.x > 1) {
        Bits piece = u.pieces[lane % PIECES];
        agree(mail[j % 2], tag, lane, best, piece);
        if (lane < PIECES) u.pieces[lane] = piece;
      }
      if (lane == 0) pivot_size = best.size, pivot_row = best.row;
      if (lane == 0 && blockIdx.x == 0) pivots[j] = best.row;
    }
    __syncthreads();

    const Real scale = scale_for(pivot_size);
    UNROLLED(r, ROWS) {
      place[r] = place[r] == pivot_row ? j : place[r] == j ? pivot_row : place[r];
      const Scalar head = x[r][0];
      const Scalar l = place[r] > j ? scaled(head, scale) * u.entries[0] : Scalar(0);
      UNROLLED(k, WIDTH - 1) x[r][k] = eliminated(x[r][k + 1], l, u.entries[k + 1]);
      x[r][WIDTH - 1] = place[r] > j ? l : head;
    }
    nominate(j + 1);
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
