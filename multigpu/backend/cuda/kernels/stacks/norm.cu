// The Frobenius norm or the 1-norm of each matrix, in one pass. `lanes` threads take a matrix: a
// power of two up to 32, or the whole block.
#include "stacks/stack.cuh"
#include "stacks/blocks.cuh"

template <class Combine>
__device__ Real across_lanes(Real x, int lanes, Combine combine) {
  if (lanes > 32) return across_block(x, combine);
  for (int distance = 1; distance < lanes; distance *= 2)
    x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
  return x;
}

// A lane sums every `lanes`-th column, and the last row has only `rest` columns. So a contiguous
// matrix can be given as rows that are `lanes` wide.
extern "C" __global__ void __launch_bounds__(256)
    norms(const Batch batch, const Operand a, Index m, Index n, Index rest, Index lanes,
          Index frobenius, Real* out) {
  constexpr int AT_ONCE = sizeof(Scalar) == 4 ? 16 : 8;
  const int width = lanes, bits = __ffs(width) - 1, member = threadIdx.x & width - 1;
  const Index matrix = min(Index(blockIdx.x) * blockDim.x + threadIdx.x >> bits, batch.count - 1);
  const Scalar* given = a.base + a.offset(matrix);
  Real result = 0, size = 0;
  for (int j = member; j < n; j += width) {
    const int rows = m - (j >= rest);
    const Scalar* from = given + j * a.column;
    Real sum = 0;
    for (int top = 0; top < rows; top += AT_ONCE) {
      Scalar x[AT_ONCE];
      UNROLLED(r, AT_ONCE) x[r] = top + r < rows ? *from : Scalar(0), from += a.row;
      UNROLLED(r, AT_ONCE) size += magnitude(x[r]);
      if (frobenius)
        UNROLLED(r, AT_ONCE) sum += squared_modulus(x[r]);
      else
        UNROLLED(r, AT_ONCE) sum += IS_COMPLEX ? sqrt(squared_modulus(x[r])) : magnitude(x[r]);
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
