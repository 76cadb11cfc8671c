// Products of M x K and K x N matrices. A team is ACROSS lanes wide, and each lane sums a block.
// With CHAIN the left ones are square, and a team multiplies up a short sequence of them.
#include "stacks/teams.cuh"

constexpr int DOWN = LANES / ACROSS;
constexpr int HEIGHT = (M + DOWN - 1) / DOWN, WIDTH = (N + ACROSS - 1) / ACROSS;

// Blocks that pass the edge repeat the last row or column. `c` may share memory with `a` or `b`.
__device__ inline void multiply(const Team& team, Tile<M, K>& a, Tile<K, N>& b, Tile<M, N>& c,
                                Real& size) {
  const auto row = [&](int r) {
    const int i = r * DOWN + team.member / ACROSS;
    return M % DOWN ? min(i, M - 1) : i;
  };
  const auto column = [&](int s) {
    const int j = team.member % ACROSS * WIDTH + s;
    return N % ACROSS ? min(j, N - 1) : j;
  };
  Scalar sums[HEIGHT][WIDTH];
  UNROLLED(r, HEIGHT)
    UNROLLED(s, WIDTH) sums[r][s] = Scalar(0);
#pragma unroll 4
  for (int k = 0; k < K; ++k)
    UNROLLED(r, HEIGHT) {
      const Scalar x = a(row(r), k);
      UNROLLED(s, WIDTH) sums[r][s] = multiply_add(x, b(k, column(s)), sums[r][s]);
    }
  __syncwarp();
  UNROLLED(r, HEIGHT)
    UNROLLED(s, WIDTH) size += magnitude(c(row(r), column(s)) = sums[r][s]);
}

#if CHAIN
// The warp writes the tiles of all its teams to a stack of any strides.
__device__ inline void scatter(const Team& team, Tile<M, N>* tiles, const Operand& to) {
  constexpr int SIZE = M * N, TOTAL = TEAMS * SIZE;
  const Index own = to.offset(team.matrix);
  __syncwarp();
#pragma unroll 4
  for (int turn = 0; turn < (TOTAL + 31) / 32; ++turn) {
    const unsigned e = min(32 * turn + team.lane, TOTAL - 1);
    const int i = e % SIZE / N, j = e % N;
    const Index offset = TEAMS == 1 ? own : from_lane(own, e / SIZE * LANES);
    const_cast<Scalar*>(to.base)[offset + i * to.row + j * to.column] = tiles[e / SIZE](i, j);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    advance(const __grid_constant__ Batch batch, Operand steps, Index count,
            const __grid_constant__ Operand start, Operand out) {
  __shared__ Tile<M, M> factors[WARPS][TEAMS];
  __shared__ Tile<M, N> states[WARPS][TEAMS];
  const Team team(batch);
  if (team.is_idle()) return;
  auto& state = states[team.warp][team.number];
  load(team, start, states[team.warp]);
  for (int t = 0; t < count; ++t, steps.base += steps.block, out.base += out.block) {
    load(team, steps, factors[team.warp]);
    Real unused = 0;
    multiply(team, factors[team.warp][team.number], state, state, unused);
    scatter(team, states[team.warp], out);
  }
}
#endif

#if CHAIN && M == N
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    chain(const __grid_constant__ Batch batch, Operand steps, Index count, Scalar* out) {
  __shared__ Tile<N, N> factors[WARPS][TEAMS], products[WARPS][TEAMS];
  const Team team(batch);
  if (team.is_idle()) return;
  auto& product = products[team.warp][team.number];
  load(team, steps, products[team.warp]);
  for (int t = 1; t < count; ++t) {
    steps.base += steps.block;
    load(team, steps, factors[team.warp]);
    Real unused = 0;
    multiply(team, factors[team.warp][team.number], product, product, unused);
  }
  store<N, N>(team, out, [&](int t, int i, int j) { return products[team.warp][t](i, j); });
}
#elif !CHAIN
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
  Real size = 0;
  multiply(team, tiles.given.a[team.number], tiles.given.b[team.number], tiles.c[team.number],
           size);
  team.doubt_unless(is_finite(size));
  store<M, N>(team, out, [&](int t, int i, int j) { return tiles.c[t](i, j); });
}
#endif
