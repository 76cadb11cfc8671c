// Triangular systems of any order, for SIDES right-hand sides, with a warp for each. The
// triangle is read once, where it lies, in tiles of 32 x 32. Lane i takes row i of each tile.
#include "stacks/teams.cuh"

typedef Scalar Square[32][33];

// This copies the tile at (top, left), as far as it is `inside`, along whichever axis is
// contiguous.
template <class Inside>
__device__ void stage(const Team& team, const Operand& a, const Scalar* matrix, int top, int left,
                      bool conjugate, Square& tile, Inside inside) {
  constexpr int AT_ONCE = sizeof(Scalar) == 16 ? 16 : 32;
  const bool by_columns = abs(a.row) < abs(a.column);
  const Index step = by_columns ? a.column : a.row;
  const Scalar* from =
      matrix + top * a.row + left * a.column + team.lane * (by_columns ? a.row : a.column);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < 32; first += AT_ONCE) {
    Scalar held[AT_ONCE];
    UNROLLED(e, AT_ONCE) {
      const int i = by_columns ? team.lane : first + e, j = by_columns ? first + e : team.lane;
      held[e] = inside(i, j) ? from[(first + e) * step] : Scalar(0);
    }
    UNROLLED(e, AT_ONCE)
      (by_columns ? tile[team.lane][first + e] : tile[first + e][team.lane]) =
          conjugate ? conjugated(held[e]) : held[e];
  }
  __syncwarp();
}

// The blocks along y share the `k` right-hand sides. An `upper` triangle is taken from its far end,
// which makes it a lower one.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    solve(const __grid_constant__ Batch batch, Operand a, Operand b, Index order, Index k,
          Index upper, Index conjugate, Index unit, Scalar* out) {
  __shared__ Square tiles[WARPS];
  const Team team(batch);
  if (team.is_idle()) return;
  Square& tile = tiles[team.warp];
  const int n = order, me = team.lane, start = blockIdx.y * SIDES;
  const Scalar *matrix = a.base + a.offset(team.matrix), *sides = b.base + b.offset(team.matrix);
  if (upper) {
    matrix += (n - 1) * (a.row + a.column), sides += (n - 1) * b.row;
    a.row = -a.row, a.column = -a.column, b.row = -b.row;
  }
  const auto unknown = [&](int i, int c) -> Scalar& {
    return out[(team.matrix * n + (upper ? n - 1 - i : i)) * k + start + c];
  };

  Real sizes[SIDES] = {};
  bool sound = true;
  for (int top = 0; top < n; top += 32) {
    const int rows = min(n - top, 32);
    Scalar x[SIDES];
    UNROLLED(c, SIDES) {
      const bool exists = me < rows && start + c < k;
      x[c] = exists ? sides[(top + me) * b.row + (start + c) * b.column] : Scalar(0);
      sizes[c] += magnitude(x[c]);
    }
    for (int left = 0; left < top; left += 32) {
      Scalar known[SIDES];
      UNROLLED(c, SIDES) known[c] = start + c < k ? unknown(left + me, c) : Scalar(0);
      stage(team, a, matrix, top, left, conjugate, tile, [&](int i, int) { return i < rows; });
#pragma unroll 8
      for (int j = 0; j < 32; ++j)
        UNROLLED(c, SIDES) x[c] = multiply_add(-tile[me][j], from_lane(known[c], j), x[c]);
    }

    stage(team, a, matrix, top, top, conjugate, tile,
          [&](int i, int j) { return i < rows && j + int(unit) <= i; });
    const Scalar pivot = unit || me >= rows ? Scalar(1) : tile[me][me];
    const Scalar inverse = quick_reciprocal(pivot);
    sound &= is_moderate(magnitude(pivot));
#pragma unroll 4
    for (int j = 0; j < rows - 1; ++j) {
      const Scalar entry = j < me ? -tile[me][j] : Scalar(0);
      UNROLLED(c, SIDES) x[c] = multiply_add(entry, from_lane(x[c] * inverse, j), x[c]);
    }
    UNROLLED(c, SIDES)
      if (me < rows && start + c < k) sound &= is_finite(unknown(top + me, c) = x[c] * inverse);
  }
  UNROLLED(c, SIDES) sound &= is_safe_side(team.sum(sizes[c]));
  team.doubt_unless(sound);
}
