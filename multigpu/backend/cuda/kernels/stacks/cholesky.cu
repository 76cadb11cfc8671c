// The Cholesky factors of N x N matrices, or with `upper` their adjoints.
#include "stacks/factoring.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    cholesky(const __grid_constant__ Batch batch, const __grid_constant__ Operand a, Index upper,
             Scalar* out) {
  __shared__ Tile<N, N> all_tiles[WARPS][TEAMS];
  const Team team(batch);
  if (team.is_idle()) return;
  const auto tiles = all_tiles[team.warp];
  load(team, a, tiles);

  Rows<N, N> rows;
  rows.read(team, tiles[team.number]);
  team.doubt_unless(factor_definite<false>(team, rows));
  UNROLLED(r, rows.SLOTS)
    UNROLLED(j, N)
      if (j > rows.index(team, r)) rows.at[r][j] = Scalar(0);
  rows.write(team, tiles[team.number], [&](int r) { return rows.index(team, r); });
  if (upper)
    store<N, N>(team, out, [&](int t, int i, int j) { return conjugated(tiles[t](j, i)); });
  else
    store<N, N>(team, out, [&](int t, int i, int j) { return tiles[t](i, j); });
}
