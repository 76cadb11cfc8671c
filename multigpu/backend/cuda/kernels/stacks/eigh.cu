// Eigenvalues of Hermitian N x N matrices, and with VECTORS eigenvectors, by two-sided Jacobi.
//
// Member i holds row i of A and of V. Registers cannot be indexed, so the columns change places
// after each round, and those that meet are always neighbours. The rows stay where they are. A's
// diagonal is kept apart, with zeros in its places.
#include "stacks/jacobi.cuh"

constexpr int EVEN = N + N % 2, PAIRS = EVEN / 2, ROUNDS = EVEN - 1;
typedef Scalar Row[EVEN];

__device__ inline void rotate_columns(Row& row, const Rotation* rotations) {
  Row next;
  UNROLLED(k, PAIRS) {
    const Rotation rotation = rotations[k];
    next[moved(2 * k, 1, EVEN)] = rotation.first(row[2 * k], row[2 * k + 1]);
    next[moved(2 * k + 1, 1, EVEN)] = rotation.second(row[2 * k], row[2 * k + 1]);
  }
  UNROLLED(j, EVEN) row[j] = next[j];
}

__device__ inline void sweep(const Team& team, Row& a, Real& diagonal, Row& v,
                             Rotation* rotations) {
  const bool plays = team.member < EVEN;
#pragma unroll 1
  for (int round = 0; round < ROUNDS; ++round) {
    const int place = plays ? moved(team.member, round, EVEN) : 0;
    const int partner = moved(place ^ 1, ROUNDS - round, EVEN);
    const bool is_first = place % 2 == 0;
    Scalar off = Scalar(0);
    UNROLLED(k, PAIRS) {
      const Scalar left = a[2 * k], right = a[2 * k + 1];
      const bool own = 1 << place / 2 & 1 << k;  // Comparing would make an index of it.
      off = own ? right : off;
      a[2 * k] = own ? Scalar(0) : left, a[2 * k + 1] = own ? Scalar(0) : right;
    }
    off = team.from(off, is_first ? team.member : partner);
    const Real other = team.from(diagonal, partner);
    const Real first = is_first ? diagonal : other, second = is_first ? other : diagonal;
    Real shift;
    const Rotation rotation =
        Rotation::of(off, first, second, is_negligible(off, first, second, EPSILON), shift);
    diagonal += is_first ? -shift : shift;

    __syncwarp();
    if (plays && is_first) rotations[place / 2] = rotation;
    __syncwarp();
    const Scalar weight = is_first ? -rotation.s : conjugated(rotation.s);
    UNROLLED(j, EVEN) a[j] = multiply_add(weight, team.from(a[j], partner), a[j] * rotation.c);
    rotate_columns(a, rotations);
    if (VECTORS) rotate_columns(v, rotations);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    eigh(const __grid_constant__ Batch batch, const __grid_constant__ Operand given, Real* values,
         Scalar* vectors) {
  __shared__ Tile<N, N> all_tiles[WARPS][TEAMS];
  __shared__ Rotation rotations[WARPS][TEAMS][PAIRS];
  const Team team(batch);
  if (team.is_idle()) return;
  const auto tiles = all_tiles[team.warp];
  auto& tile = tiles[team.number];
  load(team, given, tiles);

  const int i = team.member;
  Row a, v;
  Real diagonal = i < N ? real_part(as_diagonal(tile(i, i))) : 0, size = fabs(diagonal);
  UNROLLED(j, EVEN) {
    a[j] = i >= N || j >= N || j == i ? Scalar(0) : j < i ? tile(i, j) : conjugated(tile(j, i));
    v[j] = Scalar(i == j);
    size += magnitude(a[j]);
  }
  size = team.sum(size);
  bool sound = size == 0 || is_moderate(size);

  for (int sweeps = 0;; ++sweeps) {
    bool converged = true;
    UNROLLED(j, N) converged &= is_negligible(a[j], diagonal, team.from(diagonal, j), EPSILON);
    if (__all_sync(WHOLE_WARP, converged || !sound || sweeps == MOST_SWEEPS)) {
      sound &= converged;
      break;
    }
    sweep(team, a, diagonal, v, rotations[team.warp][team.number]);
  }
  team.doubt_unless(sound);

  const int rank = rank_of<N>(team, diagonal);
  if (team.owns() && i < N) values[team.matrix * N + rank] = diagonal;
  if (!VECTORS) return;
  __syncwarp();
  UNROLLED(j, N) {
    const int column = team.from(rank, j);
    if (i < N) tile(i, column) = v[j];
  }
  __syncwarp();
  // The rotations' rounding errors show most in the lengths of the vectors.
  if (i < N) {
    Real square = 0;
    UNROLLED(k, N) square += squared_modulus(tile(k, i));
    UNROLLED(k, N) tile(k, i) = tile(k, i) * fma(Real(-0.5), square, Real(1.5));
  }
  store<N, N>(team, vectors, [&](int t, int i, int j) { return tiles[t](i, j); });
}
