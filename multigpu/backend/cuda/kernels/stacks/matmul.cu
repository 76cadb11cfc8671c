// Products of M x K and K x N matrices. A team is ACROSS lanes wide, and each lane sums a block.
#include "stacks/teams.cuh"

constexpr int DOWN = LANES / ACROSS;
constexpr int HEIGHT = (M + DOWN - 1) / DOWN, WIDTH = (N + ACROSS - 1) / ACROSS;

union Tiles {
  struct {
    Tile<M, K> a[TEAMS];
    Tile<K, N> b[TEAMS];
  } given;
  Tile<M, N> c[TEAMS];
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    matmul(const __grid_constant__ Batch batch, const __grid_constant__ Operand left,
           const __grid_constant__ Operand right, Scalar* out) {
  __shared__ Tiles all_tiles[WARPS];
  const Team team(batch);
  if (team.is_idle()) return;
  Tiles& tiles = all_tiles[team.warp];
  load(team, left, tiles.given.a);
  load(team, right, tiles.given.b);

  // Blocks that pass the edge repeat the last row or column.
  const auto row = [&](int r) {
    const int i = r * DOWN + team.member / ACROSS;
    return M % DOWN ? min(i, M - 1) : i;
  };
  const auto column = [&](int c) {
    const int j = team.member % ACROSS * WIDTH + c;
    return N % ACROSS ? min(j, N - 1) : j;
  };
  Scalar sums[HEIGHT][WIDTH];
  UNROLLED(r, HEIGHT)
    UNROLLED(c, WIDTH) sums[r][c] = Scalar(0);
#pragma unroll 4
  for (int k = 0; k < K; ++k)
    UNROLLED(r, HEIGHT) {
      const Scalar a = tiles.given.a[team.number](row(r), k);
      UNROLLED(c, WIDTH)
        sums[r][c] = multiply_add(a, tiles.given.b[team.number](k, column(c)), sums[r][c]);
    }
  __syncwarp();

  Real size = 0;
  UNROLLED(r, HEIGHT)
    UNROLLED(c, WIDTH) size += magnitude(tiles.c[team.number](row(r), column(c)) = sums[r][c]);
  team.doubt_unless(is_finite(size));
  store<M, N>(team, out, [&](int t, int i, int j) { return tiles.c[t](i, j); });
}
