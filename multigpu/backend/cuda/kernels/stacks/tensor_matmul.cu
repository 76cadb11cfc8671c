// Products of M x K and K x N matrices on the FP64 tensor cores, to which single precision is
// widened. A warp sums a tile of the result from operands that it reads through the cache, so
// there is no barrier, and it checks the tile as it stores it.
#include "stacks/stack.cuh"

constexpr int HEIGHT = 16 * TALL, WIDTH = 8 * WIDE, PARTS = 1 + IS_COMPLEX;
constexpr int DOWN = (M + HEIGHT - 1) / HEIGHT, ACROSS = (N + WIDTH - 1) / WIDTH;
typedef Packet<Scalar, RUN> Entries;

// Lane 4 g + t gives x's rows g and g + 8 in column t, and y's row t in column g. It holds columns
// 2 t and 2 t + 1 of the same rows of z.
__device__ inline void mma(double (&z)[4], double upper, double lower, double y) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6},"
      "{%0, %1, %2, %3};"
      : "+d"(z[0]), "+d"(z[1]), "+d"(z[2]), "+d"(z[3])
      : "d"(upper), "d"(lower), "d"(y));
#else
  UNROLLED(half, 2)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(z[2 * half]), "+d"(z[2 * half + 1])
        : "d"(half ? lower : upper), "d"(y));
#endif
}

template <class R>
__device__ void add_product(double (&z)[1][4], R upper, R lower, R y) {
  mma(z[0], upper, lower, y);
}
template <class R>
__device__ void add_product(double (&z)[2][4], Complex<R> upper, Complex<R> lower, Complex<R> y) {
  mma(z[0], upper.re, lower.re, y.re);
  mma(z[1], upper.re, lower.re, y.im);
  mma(z[0], upper.im, lower.im, -y.im);
  mma(z[1], upper.im, lower.im, y.re);
}

// The operands are C-contiguous. So that a lane reads RUN neighbouring entries at once, the inner
// index and the columns are dealt out in runs, which K and N are multiples of.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
    matmul(const __grid_constant__ Batch batch, const __grid_constant__ Operand left,
           const __grid_constant__ Operand right, Scalar* __restrict__ out) {
  const Index tile = Index(blockIdx.x) * WARPS + threadIdx.x / 32, matrix = tile / (DOWN * ACROSS);
  if (matrix >= batch.count) return;
  const int within = tile % (DOWN * ACROSS), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int top = within / ACROSS * HEIGHT, first = within % ACROSS * WIDTH;
  const Scalar *a = left.base + left.offset(matrix), *b = right.base + right.offset(matrix);
  const auto read = [](const Scalar* from, bool inside) {
    return inside ? *reinterpret_cast<const Entries*>(from) : Entries{};
  };

  double sums[TALL][WIDE][PARTS][4] = {};
#pragma unroll AHEAD
  for (int start = 0; start < K; start += 4 * RUN) {
    const int k = start + RUN * t;
    const bool inside = K % (4 * RUN) == 0 || k < K;
    Entries x[2 * TALL], y[RUN][WIDE / RUN];
    UNROLLED(r, 2 * TALL) {
      const int i = top + 8 * r + g;
      x[r] = read(a + i * K + k, inside && (M % HEIGHT == 0 || i < M));
    }
    UNROLLED(e, RUN)
      UNROLLED(s, WIDE / RUN) {
        const int j = first + RUN * (8 * s + g);
        y[e][s] = read(b + (k + e) * N + j, inside && (N % WIDTH == 0 || j < N));
      }
    UNROLLED(e, RUN)
      UNROLLED(r, TALL)
        UNROLLED(s, WIDE)
          add_product(sums[r][s], x[2 * r].at[e], x[2 * r + 1].at[e], y[e][s / RUN].at[s % RUN]);
  }

  Real size = 0;
  out += matrix * M * N;
  UNROLLED(r, TALL)
    UNROLLED(s, WIDE / RUN)
      UNROLLED(place, 4) {
        const int i = top + 16 * r + place / 2 * 8 + g,
                  j = first + RUN * (8 * s + 2 * t + place % 2);
        Entries z;
        UNROLLED(e, RUN)
          UNROLLED(part, PARTS)
            reinterpret_cast<Real*>(&z.at[e])[part] = sums[r][RUN * s + e][part][place];
        if (i >= M || j >= N) continue;
        UNROLLED(e, RUN) size += magnitude(z.at[e]);
        *reinterpret_cast<Entries*>(out + i * N + j) = z;
      }
  if (!is_finite(size)) batch.doubt(matrix);
}
