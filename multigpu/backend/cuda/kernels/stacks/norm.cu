// The Frobenius norm or the 1-norm of M x N matrices, in one pass. LANES threads take a matrix: a
// power of two up to 32, or the whole block. Each sums every LANES-th column.
#include "stacks/stack.cuh"
#include "stacks/blocks.cuh"

// A FLAT matrix is contiguous, and is read as rows that are LANES wide, of which the last is short.
constexpr int ROWS = FLAT ? (M * N + LANES - 1) / LANES : M, COLUMNS = FLAT ? LANES : N;

template <class Combine>
__device__ Real across_lanes(Real x, Combine combine) {
  if constexpr (LANES > 32) x = across_block(x, combine);
#pragma unroll
  for (int distance = 1; distance < (LANES > 32 ? 0 : LANES); distance *= 2)
    x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    norms(const Batch batch, const Operand a, Real* out) {
  const int member = threadIdx.x % LANES;
  const Index matrix = min((Index(blockIdx.x) * THREADS + threadIdx.x) / LANES, batch.count - 1);
  const Scalar* given = a.base + a.offset(matrix);
  Real result = 0, size = 0;
  for (int j = member; j < COLUMNS; j += LANES) {
    Real sum = 0;
#pragma unroll 16
    for (int i = 0; i < ROWS; ++i) {
      const Scalar x = !FLAT                   ? given[i * a.row + j * a.column]
                       : i * LANES + j < M * N ? given[i * LANES + j]
                                               : Scalar(0);
      size += magnitude(x);
      sum += FROBENIUS ? squared_modulus(x) : IS_COMPLEX ? sqrt(squared_modulus(x)) : magnitude(x);
    }
    result = FROBENIUS ? result + sum : max(result, sum);
  }
  size = across_lanes(size, Sum());
  result = FROBENIUS ? sqrt(across_lanes(result, Sum())) : across_lanes(result, Maximum());
  if (member) return;
  out[matrix] = result;
  // Squares that underflow are negligible beside those of a moderate norm.
  if (size != 0 && !(is_moderate(size) && is_moderate(result))) batch.doubt(matrix);
}
