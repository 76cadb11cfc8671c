// The SVD of tall matrices of up to 32 * DEPTH rows by one-sided Jacobi, with a block for each
// matrix and a warp for each pair of columns. The columns lie in global memory, and mostly in the
// caches. A matrix with a column that vanishes is left to the careful path.
#include "stacks/jacobi.cuh"
#include "stacks/blocks.cuh"

// A warp's share of a column.
struct Column {
  Scalar at[DEPTH];

  __device__ Column(const Scalar* from, int length) {
    UNROLLED(r, DEPTH) at[r] = row(r) < length ? from[row(r)] : Scalar(0);
  }
  __device__ static int row(int r) { return 32 * r + threadIdx.x % 32; }
  __device__ Real squared_length() const {
    Real sum = 0;
    UNROLLED(r, DEPTH) sum += squared_modulus(at[r]);
    return across_warp(sum, Sum());
  }
};

__device__ inline void rotate(const Rotation& rotation, const Column& p, const Column& q,
                              Scalar* to_p, Scalar* to_q, int length) {
  UNROLLED(r, DEPTH)
    if (const int i = Column::row(r); i < length) {
      to_p[i] = rotation.first(p.at[r], q.at[r]);
      to_q[i] = rotation.second(p.at[r], q.at[r]);
    }
}

// Each column of `work` is one of A and then, given `vh`, one of V. `ut` gets the transpose of U.
extern "C" __global__ void __launch_bounds__(THREADS)
    svd(const Batch batch, const Operand a, Index rows, Index columns, Scalar* work, Real* s,
        Scalar* ut, Scalar* vh) {
  __shared__ Real values[32 * DEPTH], vanishing[32 * DEPTH];
  const Team team(batch);
  const int m = rows, n = columns, even = n + n % 2, pitch = m + (vh ? n : 0);
  const Scalar* given = a.base + a.offset(blockIdx.x);
  work += Index(blockIdx.x) * n * pitch;

  Real size = 0;
  for (int e = threadIdx.x; e < m * n; e += THREADS)
    size += magnitude(given[e / n * a.row + e % n * a.column]);
  size = across_block(size, Sum());
  const Real scale = scale_for_squares(size);
  for (int j = team.warp; j < n; j += THREADS / 32) {
    for (int i = team.lane; i < pitch; i += 32)
      work[j * pitch + i] = i < m ? given[i * a.row + j * a.column] * scale : Scalar(i - m == j);
    vanishing[j] = vanishing_square(Column(work + j * pitch, m).squared_length());
  }
  __syncthreads();

  const Real tolerance = (1 + sqrt(Real(m)) / 2) * EPSILON;
  bool active = is_moderate(size), sound = active;
  for (int sweeps = 0; sweeps < MOST_SWEEPS && active; ++sweeps) {
    bool again = false;
    for (int round = 0; round < even - 1; ++round) {
      for (int pair = team.warp; pair < even / 2; pair += THREADS / 32) {
        const int j = moved(2 * pair, round, even), k = moved(2 * pair + 1, round, even);
        if (j == n || k == n) continue;
        Scalar *to_p = work + j * pitch, *to_q = work + k * pitch, off = Scalar(0);
        const Column p(to_p, m), q(to_q, m);
        UNROLLED(r, DEPTH) off = multiply_add(conjugated(p.at[r]), q.at[r], off);
        off = team.sum(off);
        const Real first = p.squared_length(), second = q.squared_length();
        if (first < vanishing[j] || second < vanishing[k] ||
            is_negligible(off, first, second, tolerance))
          continue;
        Real shift;
        const Rotation rotation = Rotation::of(off, first, second, false, shift);
        again |= !is_slight(rotation, off, first, second);
        rotate(rotation, p, q, to_p, to_q, m);
        if (vh) rotate(rotation, Column(to_p + m, n), Column(to_q + m, n), to_p + m, to_q + m, n);
      }
      __syncthreads();
    }
    active = __syncthreads_or(again);
  }

  // Rounding errors have stretched a column of A and the same column of V alike.
  const auto shrink_of = [&](int j) {
    return vh ? fma(Real(-0.5), Column(work + j * pitch + m, n).squared_length(), Real(1.5)) : 1;
  };
  for (int j = team.warp; j < n; j += THREADS / 32) {
    const Real square = Column(work + j * pitch, m).squared_length();
    sound &= square >= vanishing[j] || !vh;
    values[j] = sqrt(square) * shrink_of(j) / scale;
  }
  if (!sound || active) batch.doubt(blockIdx.x);
  __syncthreads();
  for (int j = team.warp; j < n; j += THREADS / 32) {
    Index rank = Index(blockIdx.x) * n;
    for (int k = 0; k < n; ++k) rank += values[k] > values[j] || (values[k] == values[j] && k < j);
    s[rank] = values[j];
    if (!vh) continue;
    const Scalar* column = work + j * pitch;
    const Real inverse = 1 / sqrt(Column(column, m).squared_length()), shrink = shrink_of(j);
    for (int i = team.lane; i < m; i += 32) ut[rank * m + i] = column[i] * inverse;
    for (int i = team.lane; i < n; i += 32) vh[rank * n + i] = conjugated(column[m + i]) * shrink;
  }
}
