// LU of M x N matrices: the factors if FACTORS, and otherwise the determinant.
#include "stacks/factoring.cuh"

#if FACTORS
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    lu(const __grid_constant__ Batch batch, const __grid_constant__ Operand a, Index* p, Scalar* l,
       Scalar* u) {
  constexpr int K = M < N ? M : N;
  __shared__ Tile<M, N> all_tiles[WARPS][TEAMS];
  const Team team(batch);
  if (team.is_idle()) return;
  const auto tiles = all_tiles[team.warp];
  load(team, a, tiles);

  Elimination<M, N> rows(team);
  rows.read(team, tiles[team.number]);
  rows.run<K, true>(team, [](int, Scalar pivot, Scalar, bool) { return pivot; });
  // NaN and infinity reach a later pivot, unless they are beyond the last one.
  UNROLLED(r, rows.SLOTS) {
    UNROLLED(j, N)
      if (j >= K) rows.sound &= is_finite(rows.at[r][j]);
    if (team.owns() && rows.exists(team, r))
      p[team.matrix * M + rows.index(team, r)] = rows.place[r];
  }
  team.doubt_unless(rows.sound);
  rows.write(team, tiles[team.number], [&](int r) { return rows.place[r]; });
  store<M, K>(team, l,
              [&](int t, int i, int j) { return i > j ? tiles[t](i, j) : Scalar(i == j); });
  store<K, N>(team, u, [&](int t, int i, int j) { return i > j ? Scalar(0) : tiles[t](i, j); });
}
#else
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    determinant(const __grid_constant__ Batch batch, const __grid_constant__ Operand a,
                Scalar* values, Real* logs) {
  __shared__ Tile<N, N> tiles[WARPS][TEAMS];
  const Team team(batch);
  if (team.is_idle()) return;
  load(team, a, tiles[team.warp]);

  Elimination<N, N> rows(team);
  Determinant product = {1, 0};
  rows.read(team, tiles[team.warp][team.number]);
  rows.run<N, false>(team, [&](int, Scalar pivot, Scalar, bool swapped) {
    product.multiply(pivot, swapped);
    return pivot;
  });
  if (team.owns() && team.member == 0)
    team.doubt_unless(product.store(team.matrix, values, logs) && rows.sound);
}
#endif
