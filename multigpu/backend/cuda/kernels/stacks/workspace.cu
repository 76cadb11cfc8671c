// Copying stacks into their workspace and out of it, with the checks of operands and results.
#include "stacks/stack.cuh"
#include "stacks/workspace.cuh"
#include "stacks/blocks.cuh"

// These are the values of `Read` in fused/blocked.py.
enum { WHOLE, UPPER, UNIT_UPPER, SYMMETRIC, HERMITIAN };
// Single precision has little range to spare, so it has twelve probes, and a small margin.
constexpr Real MARGIN = IS_DOUBLE ? PROBE_MARGIN : 4;

// This fills the workspace, and notes each matrix's 1-norm. Without b, its `k` columns are the
// identity's.
extern "C" __global__ void __launch_bounds__(256)
    gather(const Batch batch, const Work work, const Operand a, Index read, Index conjugate,
           const Operand b, Index k, Real* norms) {
  const Scalar *matrix = a.base + a.offset(blockIdx.x), *sides = b.base + b.offset(blockIdx.x);
  Real norm = 0;
  bool sound = true;
  for (int j = threadIdx.x; j < work.width; j += blockDim.x) {
    const int side = j - work.n;
    const auto entry = [&](int i) {
      if (side >= k) return Scalar(probe_entry(side - k, i));
      if (side >= 0) return b.base ? sides[i * b.row + side * b.column] : Scalar(i == side);
      if ((read == UPPER && i > j) || (read == UNIT_UPPER && i >= j)) return Scalar(i == j);
      const bool mirrored = read >= SYMMETRIC && i < j;
      const Scalar x = matrix[mirrored ? j * a.row + i * a.column : i * a.row + j * a.column];
      if (read == HERMITIAN && i == j) return as_diagonal(x);
      return bool(conjugate) != (mirrored && read == HERMITIAN) ? conjugated(x) : x;
    };
    Real sum = 0;
    for (int top = 0; top < work.m; top += 8) {
      Scalar x[8];
      UNROLLED(r, 8) x[r] = top + r < work.m ? entry(top + r) : Scalar(0);
      UNROLLED(r, 8)
        if (top + r < work.m) sum += magnitude(work(top + r, j) = x[r]);
    }
    sound &= side < 0 ? is_finite(sum) : is_safe_side(sum);
    if (side < 0) norm = max(norm, sum);
  }
  norms[blockIdx.x] = across_block(norm, Maximum());
  if (!sound) batch.doubt(blockIdx.x);
}

// This copies out the `k` solutions, with their rows `reversed` or not. The matrix's condition is
// judged by the probes, or by the solutions if they are its `inverse`.
extern "C" __global__ void __launch_bounds__(256)
    scatter(const Batch batch, const Work work, Index k, Index reversed, Index inverse,
            const Real* norms, Scalar* out) {
  out += blockIdx.x * work.n * k;
  for (int side = threadIdx.x; side < work.width - work.n; side += blockDim.x) {
    Real sum = 0;
    for (int top = 0; top < work.n; top += 8) {
      Scalar x[8];
      UNROLLED(r, 8) x[r] = top + r < work.n ? work(top + r, work.n + side) : Scalar(0);
      UNROLLED(r, 8) {
        sum += magnitude(x[r]);
        if (side < k && top + r < work.n)
          out[(reversed ? work.n - 1 - top - r : top + r) * k + side] = x[r];
      }
    }
    const bool sound = side >= k || inverse
                           ? is_well_conditioned(norms[blockIdx.x], inverse ? sum : sum * MARGIN)
                           : is_finite(sum);
    if (!sound) batch.doubt(blockIdx.x);
  }
}

extern "C" __global__ void __launch_bounds__(256)
    split(const Batch batch, const Work work, const int* origins, Index* p, Scalar* l, Scalar* u) {
  const int m = work.m, n = work.n, k = min(m, n), j = threadIdx.x;
  if (j < m) p[Index(blockIdx.x) * m + origins[Index(blockIdx.x) * m + j]] = j;
  if (j >= n) return;
  l += Index(blockIdx.x) * m * k, u += Index(blockIdx.x) * k * n;
  Real sum = 0;
  for (int top = 0; top < m; top += 8) {
    Scalar x[8];
    UNROLLED(r, 8) x[r] = top + r < m ? work(top + r, j) : Scalar(0);
    UNROLLED(r, 8) {
      const int i = top + r;
      sum += magnitude(x[r]);
      if (i < m && j < k) l[i * k + j] = i > j ? x[r] : Scalar(i == j);
      if (i < k) u[i * n + j] = i > j ? Scalar(0) : x[r];
    }
  }
  if (!is_finite(sum)) batch.doubt(blockIdx.x);
}

extern "C" __global__ void determinant(const Batch batch, const Determinant* products,
                                       Scalar* values, Real* logs) {
  const Index matrix = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (matrix < batch.count && !products[matrix].store(matrix, values, logs)) batch.doubt(matrix);
}
