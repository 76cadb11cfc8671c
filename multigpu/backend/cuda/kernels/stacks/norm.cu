// The Frobenius norm or the 1-norm of each matrix, in one pass. `lanes` threads take a matrix: a
// power of two below 32, or the whole block.
#include "stacks/stack.cuh"
#include "stacks/blocks.cuh"

template <class Combine>
__device__ Real across_lanes(Real x, int lanes, Combine combine) {
  if (lanes >= 32) return across_block(x, combine);
  for (int distance = 1; distance < lanes; distance *= 2)
    x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
  return x;
}

extern "C" __global__ void __launch_bounds__(256)
    norms(const Batch batch, const Operand a, Index m, Index n, Index lanes, Index frobenius,
          Real* out) {
  const int width = lanes, member = threadIdx.x % width;
  const Index matrix =
      min(Index(blockIdx.x) * (blockDim.x / width) + threadIdx.x / width, batch.count - 1);
  const Scalar* given = a.base + a.offset(matrix);
  Real result = 0, size = 0;
  for (Index j = member; j < n; j += width) {
    Real sum = 0;
#pragma unroll 8
    for (int i = 0; i < m; ++i) {
      const Scalar x = given[i * a.row + j * a.column];
      size += magnitude(x);
      sum += frobenius ? squared_modulus(x) : IS_COMPLEX ? sqrt(squared_modulus(x)) : magnitude(x);
    }
    result = frobenius ? result + sum : max(result, sum);
  }
  size = across_lanes(size, width, Sum());
  result =
      frobenius ? sqrt(across_lanes(result, width, Sum())) : across_lanes(result, width, Maximum());
  if (member) return;
  out[matrix] = result;
  // Squares that underflow are negligible beside those of a moderate norm.
  if (size != 0 && !(is_moderate(size) && is_moderate(result))) batch.doubt(matrix);
}
