// General systems of order N with one right-hand side. That and the probes ride along as further
// columns of the elimination, so no lane idles, and the factors never leave the registers.
#include "stacks/factoring.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    solve(const __grid_constant__ Batch batch, const __grid_constant__ Operand given,
          const __grid_constant__ Operand b, Scalar* out) {
  __shared__ Tile<N, N> tiles[WARPS][TEAMS];
  const Team team(batch);
  if (team.is_idle()) return;
  auto& a = tiles[team.warp][team.number];
  Elimination<N, N + 1 + PROBES> rows(team);
  Real size_of_b = 0, norm = 0;
  UNROLLED(r, rows.SLOTS) {
    const int i = min(rows.index(team, r), N - 1);
    size_of_b += magnitude(rows.at[r][N] = b.base[b.offset(team.matrix) + i * b.row]);
    UNROLLED(p, PROBES) rows.at[r][N + 1 + p] = Scalar(probe_entry(p, i));
  }
  load(team, given, tiles[team.warp]);
  UNROLLED(r, rows.SLOTS) {
    const int i = min(rows.index(team, r), N - 1);
    Real of_column = 0;
    UNROLLED(j, N) rows.at[r][j] = a(i, j), of_column += magnitude(a(j, i));
    norm = max(norm, of_column);
  }
  rows.run<N, false>(team, [](int, Scalar, Scalar inverse, bool) { return inverse; });

  // The row at place k has the reciprocal of its pivot in column k.
  Real sizes[1 + PROBES] = {};
  UNROLLED(step, N) {
    const int k = N - 1 - step;
    const auto row = rows.find(team, k);
    UNROLLED(c, 1 + PROBES) {
      const Scalar x = team.from(rows.own(row, N + c) * rows.own(row, k), row.holder);
      sizes[c] += magnitude(x);
      UNROLLED(r, rows.SLOTS) {
        Scalar& rest = rows.at[r][N + c];
        if (c > 0 || rows.place[r] < k) rest = multiply_add(-rows.at[r][k], x, rest);
        if (c == 0 && row.mine[r]) rest = x;
      }
    }
  }
  norm = team.largest(norm);
  bool sound = is_safe_side(team.sum(size_of_b)) && rows.sound && is_finite(sizes[0]);
  UNROLLED(p, PROBES) sound &= is_well_conditioned(norm, sizes[1 + p] * PROBE_MARGIN);
  team.doubt_unless(sound);
  UNROLLED(r, rows.SLOTS)
    if (team.owns() && rows.exists(team, r)) out[team.matrix * N + rows.place[r]] = rows.at[r][N];
}
