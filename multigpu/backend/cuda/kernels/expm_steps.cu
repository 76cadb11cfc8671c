// The steps between cuBLAS's products, for matrices too large for the fused kernels. They follow
// expm.cuh. Each is one pass over its stacks, with a warp for each row.
//
// From `horner_terms` on, matrices are in order of their squarings, most first, so that those
// which still need one are always a prefix of the stack.
#include "scalar.cuh"

constexpr int WARPS = 8;

struct RowOf {
  Index row, matrix, i, n;  // `row` counts through the whole stack

  __device__ RowOf(Index n) : row(Index(blockIdx.x) * WARPS + threadIdx.x / 32), n(n) {
    matrix = row / n;
    i = row - matrix * n;
  }
  __device__ Index in(Index other_matrix) const { return (other_matrix * n + i) * n; }
};

#define COLUMNS(j) _Pragma("unroll 4") for (Index j = threadIdx.x % 32; j < n; j += 32)

// The squared 2-norm of each row.
extern "C" __global__ void row_norms(const Scalar* __restrict__ a, Index count, Index n,
                                     Real* out) {
  const RowOf at(n);
  if (at.matrix >= count) return;
  Real sum = 0;
  COLUMNS(j) sum += squared_modulus(a[at.row * n + j]);
  sum = across_warp(sum, Sum());
  if (threadIdx.x % 32 == 0) out[at.row] = sum;
}

// For each row r of E = F + H, the sum over c of |E[r, c] E[c, r]|.
extern "C" __global__ void mirror_sums(const Scalar* __restrict__ f, const Real* held, Index count,
                                       Index n, Real* out) {
  const RowOf at(n);
  if (at.matrix >= count) return;
  Real sum = 0;
  COLUMNS(j) {
    const Scalar offset = Scalar(j == at.i ? held[at.row] : 0);
    sum += modulus((f[at.row * n + j] + offset) * (f[(at.matrix * n + j) * n + at.i] + offset));
  }
  sum = across_warp(sum, Sum());
  if (threadIdx.x % 32 == 0) out[at.row] = sum;
}

// From A and its `powers` 2 to 4: terms[0] = X^4, and terms[1 + q] = the coefficient of X^(4 q) in
// exp(X) - I, a cubic in X = A / 2^halvings. The last takes in the polynomial's leading term.
extern "C" __global__ void horner_terms(const Scalar* __restrict__ a,
                                        const Scalar* __restrict__ powers, Index count, Index n,
                                        const Index* order, const Index* halvings, Index degree,
                                        Scalar* __restrict__ terms) {
  const RowOf at(n);
  if (at.matrix >= count) return;
  const Index source = order[at.matrix], size = count * n * n;
  const Real s1 = scalbn(Real(1), -int(halvings[source])), s2 = s1 * s1;
  COLUMNS(j) {
    const Index from = at.in(source) + j, to = at.row * n + j;
    const Scalar x1 = a[from] * s1, x2 = powers[from] * s2, x3 = powers[from + size] * (s2 * s1);
    const Scalar x4 = terms[to] = powers[from + 2 * size] * (s2 * s2);
    UNROLLED(q, 4) {
      if (4 * q >= degree) break;
      const auto c = [=](int k) { return Real(inverse_factorial(4 * q + k)); };
      Scalar term = 4 * q + 4 == degree ? x4 * c(4) : Scalar(0);
      term = term + x3 * c(3) + x2 * c(2) + x1 * c(1);
      terms[to + (q + 1) * size] = q > 0 && j == at.i ? term + Scalar(c(0)) : term;
    }
  }
}

// Releases diagonal entries that are far from 1, and writes whole = F + H and next = H F, so that
// next += F whole completes a squaring.
extern "C" __global__ void before_squaring(Scalar* f, Real* held, Index count, Index n,
                                           Scalar* __restrict__ whole, Scalar* __restrict__ next) {
  const RowOf at(n);
  if (at.matrix >= count) return;
  const Index first = at.row * n;
  Real h = held[at.row];
  Scalar diagonal = f[first + at.i];
  if (magnitude(diagonal) > Real(0.5)) diagonal = diagonal + Scalar(h), h = 0;
  __syncwarp();
  if (threadIdx.x % 32 == 0) held[at.row] = h, f[first + at.i] = diagonal;
  COLUMNS(j) {
    const Scalar value = j == at.i ? diagonal : f[first + j];
    whole[first + j] = j == at.i ? value + Scalar(h) : value;
    next[first + j] = value * h;
  }
}

// out = F + H, in the original order. Squarings alternate between the stacks `even` and `odd`.
extern "C" __global__ void finish(const Scalar* even, const Scalar* odd, const Real* held,
                                  Index count, Index n, const Index* order, const Index* squarings,
                                  Scalar* __restrict__ out) {
  const RowOf at(n);
  if (at.matrix >= count) return;
  const Index target = order[at.matrix];
  const Scalar* __restrict__ f = (squarings[target] % 2 ? odd : even) + at.row * n;
  COLUMNS(j) out[at.in(target) + j] = j == at.i ? f[j] + Scalar(held[at.row]) : f[j];
}
