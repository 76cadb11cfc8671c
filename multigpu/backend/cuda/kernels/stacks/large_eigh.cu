// Hermitian eigenproblems by two-sided Jacobi, with a block for each matrix, which lies in shared
// memory beside its vectors. In each round a thread rotates 2 x 2 blocks from both sides.
#include "stacks/jacobi.cuh"
#include "stacks/blocks.cuh"

struct Pair {
  short p, q;
};

// The order is padded to an even one, and the rows by one more entry. `vectors` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    eigh(const Batch batch, const Operand given, Index order, Real* values, Scalar* vectors) {
  extern __shared__ Scalar memory[];
  __shared__ Rotation rotations[LARGEST / 2];
  __shared__ Pair pairs[LARGEST / 2];
  __shared__ Real diagonal[LARGEST];
  const int n = order, even = n + n % 2, half = even / 2, me = threadIdx.x;
  const auto a = [&](int i, int j) -> Scalar& { return memory[i * (even + 1) + j]; };
  const auto v = [&](int i, int j) -> Scalar& { return a(even + i, j); };
  const Scalar* matrix = given.base + given.offset(blockIdx.x);

  // A's diagonal is kept apart, with zeros in its places.
  Real size = 0;
  for (int e = me; e < even * even; e += THREADS) {
    const int i = e / even, j = e % even;
    if (vectors) v(i, j) = Scalar(i == j);
    if (j > i) continue;
    Scalar x = i < n ? matrix[i * given.row + j * given.column] : Scalar(0);
    size += magnitude(x);
    if (i == j) diagonal[i] = real_part(x), x = Scalar(0);
    a(i, j) = x, a(j, i) = conjugated(x);
  }
  size = across_block(size, Sum());

  // A thread keeps to one pair of columns, and takes every `step`-th pair of rows, and row of V.
  const int own = me % half, step = THREADS / half, first = me / half < step ? me / half : even;
  bool active = is_moderate(size);
  for (int sweeps = 0; sweeps < MOST_SWEEPS && active; ++sweeps) {
    active = false;
    for (int round = 0; round < even - 1; ++round) {
      bool turns = false;
      if (me < half) {
        const short p = moved(2 * me, round, even), q = moved(2 * me + 1, round, even);
        Real shift;
        turns = !is_negligible(a(p, q), diagonal[p], diagonal[q], EPSILON);
        rotations[me] = Rotation::of(a(p, q), diagonal[p], diagonal[q], !turns, shift);
        pairs[me] = {p, q}, diagonal[p] -= shift, diagonal[q] += shift;
        a(p, q) = a(q, p) = Scalar(0);
      }
      if (!__syncthreads_or(turns)) continue;
      active = true;
      const Rotation right = rotations[own];
      const auto [p, q] = pairs[own];
      for (int k = first; k < half; k += step) {
        const Rotation left = {conjugated(rotations[k].s), rotations[k].c};
        const auto [i, j] = pairs[k];
        const Scalar ip = right.first(a(i, p), a(i, q)), iq = right.second(a(i, p), a(i, q));
        const Scalar jp = right.first(a(j, p), a(j, q)), jq = right.second(a(j, p), a(j, q));
        a(i, p) = left.first(ip, jp), a(i, q) = left.first(iq, jq);
        a(j, p) = left.second(ip, jp), a(j, q) = left.second(iq, jq);
      }
      for (int i = first; i < n && vectors; i += step) {
        const Scalar x = v(i, p), y = v(i, q);
        v(i, p) = right.first(x, y), v(i, q) = right.second(x, y);
      }
      __syncthreads();
    }
  }
  if (active || !(size == 0 || is_moderate(size))) batch.doubt(blockIdx.x);

  if (me >= n) return;
  int rank = 0;
  for (int j = 0; j < n; ++j)
    rank += diagonal[j] < diagonal[me] || (diagonal[j] == diagonal[me] && j < me);
  values[Index(blockIdx.x) * n + rank] = diagonal[me];
  if (!vectors) return;
  // The rotations' rounding errors show most in the lengths of the vectors.
  Real square = 0;
  for (int i = 0; i < n; ++i) square += squared_modulus(v(i, me));
  for (int i = 0; i < n; ++i)
    vectors[(Index(blockIdx.x) * n + i) * n + rank] = v(i, me) * fma(Real(-0.5), square, Real(1.5));
}
