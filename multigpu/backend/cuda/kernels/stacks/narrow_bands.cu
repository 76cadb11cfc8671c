// Band systems as block tridiagonal ones with M x M blocks, for SIDES right-hand sides, by
// Gaussian elimination with scaled partial pivoting. A team holds the two block rows that reach a
// block column, with a row in each lane. U goes through `scratch`.
#include "stacks/factoring.cuh"
#include "stacks/bands.cuh"

constexpr int COLUMNS = 3 * M + SIDES;

// This reads row i of block row t, from block column t - 1 on. The identity pads the last block.
__device__ inline bool fetch(const Band& band, const Scalar* sides, const Operand& b, Index t,
                             int i, Scalar (&row)[COLUMNS], Level (&drives)[SIDES]) {
  const Index n = band.all.n, at = t * M + i;
  Real largest = 0;
  UNROLLED(j, 3 * M) {
    const Index column = (t - 1) * M + j;
    if (at >= n || column < 0 || column >= n)
      row[j] = Scalar(at == column);
    else
      row[j] = BLOCKS ? band.of_block(j / M, t, i, j % M) : band.of_band(at, column);
  }
  UNROLLED(c, SIDES) row[3 * M + c] = at < n ? sides[at * b.row + c * b.column] : Scalar(0);
  UNROLLED(j, 3 * M) largest = max(largest, magnitude(row[j]));
  const Real scale = scale_of_row(largest);
  UNROLLED(j, COLUMNS) row[j] = row[j] * scale;
  UNROLLED(c, SIDES) drives[c] = max(drives[c], level_of(row[3 * M + c]));
  return is_moderate(largest);
}

// `out` has `k` columns, of which this solves for SIDES. A pivot up to `tolerance` is doubted.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    solve(const __grid_constant__ Batch batch, const __grid_constant__ Bands bands,
          const __grid_constant__ Operand b, Index k, double tolerance,
          Scalar* __restrict__ scratch, Scalar* __restrict__ out) {
  const Team team(batch);
  if (team.is_idle()) return;
  const Band band(bands, team.matrix);
  const Scalar* sides = b.base + b.offset(team.matrix);
  const Index steps = (bands.n + M - 1) / M;
  scratch += team.matrix * steps * COLUMNS * M;

  Elimination<2 * M, COLUMNS> rows(team);
  int& place = rows.place[0];
  Scalar(&row)[COLUMNS] = rows.at[0];
  UNROLLED(j, COLUMNS) row[j] = Scalar(0);
  Level drives[SIDES] = {};
  bool sound = place < M || fetch(band, sides, b, 0, place - M, row, drives);
  for (Index t = 0; t < steps; ++t) {
    // The rows that were not chosen move up, and the lanes of the chosen ones take new rows.
    if (place >= M) {
      UNROLLED(j, 3 * M) row[j] = j < 2 * M ? row[j + M] : Scalar(0);
      place -= M;
    } else if (place >= 0) {
      sound &= fetch(band, sides, b, t + 1, place, row, drives);
      place += M;
    }
    rows.run<M, false>(team, [&](int, Scalar pivot, Scalar inverse, bool) {
      sound &= magnitude(pivot) > Real(2 * tolerance);
      return inverse;
    });
    if (0 <= place && place < M && team.owns())
      UNROLLED(j, COLUMNS) scratch[(t * COLUMNS + j) * M + place] = row[j];
  }
  __syncwarp();
  UNROLLED(c, SIDES) drives[c] = team.largest(drives[c]);
  bool grown = false;

  // Member i holds unknown i of each of the next two blocks.
  const int i = min(team.member, M - 1);
  Scalar next[SIDES], further[SIDES];
  UNROLLED(c, SIDES) next[c] = further[c] = Scalar(0);
  for (Index t = steps - 1; t >= 0; --t) {
    UNROLLED(j, COLUMNS) row[j] = team.owns() ? scratch[(t * COLUMNS + j) * M + i] : Scalar(0);
    UNROLLED(c, SIDES) {
      Scalar x = row[3 * M + c];
      UNROLLED(j, M) x = multiply_add(-row[2 * M + j], team.from(further[c], j), x);
      UNROLLED(j, M) x = multiply_add(-row[M + j], team.from(next[c], j), x);
      UNROLLED(step, M) {
        const int j = M - 1 - step;
        const Scalar known = team.from(x * row[j], j);
        x = i < j ? multiply_add(-row[j], known, x) : i == j ? known : x;
      }
      further[c] = next[c], next[c] = x;
      sound &= is_finite(x);
      grown |= has_grown(magnitude(x), drives[c]);
      if (team.owns() && team.member < M && t * M + i < bands.n)
        out[(team.matrix * bands.n + t * M + i) * k + c] = x;
    }
  }
  team.doubt_unless(sound);
  if (grown && team.owns()) batch.note_growth(team.matrix);
}
