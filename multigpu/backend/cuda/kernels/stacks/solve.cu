// Systems of order N, and inverses. The team factors with a row in each lane, and then substitutes
// with a right-hand side in each lane, reading the factors from its tile.
#include "stacks/factoring.cuh"

// These are the values of KIND, and of `Kind` in fused/programs.py.
enum { GENERAL, SYMMETRIC, HERMITIAN, DEFINITE, LOWER, UPPER, INVERSE };
constexpr bool TRIANGULAR = KIND == LOWER || KIND == UPPER;
constexpr int SLOTS = Rows<N, N>::SLOTS;
typedef Tile<N, N> Matrix;

// Each of these loops gives a member the same rows, or the same columns.
#define EACH(i)         \
  UNROLLED(slot, SLOTS) \
    if (const int i = slot * LANES + team.member; i < N)

__device__ inline void mirror(const Team& team, Matrix& a) {
  EACH(j) {
    UNROLLED(i, N)
      if (i < j) a(i, j) = KIND == SYMMETRIC ? a(j, i) : conjugated(a(j, i));
    if (KIND != SYMMETRIC) a(j, j) = as_diagonal(a(j, j));
  }
  __syncwarp();
}

__device__ inline Real one_norm(const Team& team, Matrix& a) {
  Real norm = 0;
  EACH(j) {
    Real sum = 0;
    UNROLLED(i, N) sum += magnitude(a(i, j));
    norm = max(norm, sum);
  }
  return team.largest(norm);
}

// This leaves triangles with reciprocals on the diagonal, and notes where each row came from.
__device__ inline bool factor(const Team& team, Matrix& a, unsigned char* origins, bool conjugate,
                              bool unit) {
  bool sound = true;
  if (TRIANGULAR) {
    EACH(i) {
      if (IS_COMPLEX && conjugate)
        UNROLLED(j, N) a(i, j) = conjugated(a(i, j));
      sound &= unit || is_moderate(magnitude(a(i, i)));
      a(i, i) = unit ? Scalar(1) : quick_reciprocal(a(i, i));
    }
    __syncwarp();
  } else if (KIND == DEFINITE) {
    Rows<N, N> rows;
    rows.read(team, a);
    sound = factor_definite<true>(team, rows);
    rows.write(team, a, [&](int r) { return rows.index(team, r); });
  } else {
    Elimination<N, N> rows(team);
    rows.read(team, a);
    rows.run<N, false>(team, [](int, Scalar, Scalar inverse, bool) { return inverse; });
    EACH(i) origins[rows.place[slot]] = i;
    rows.write(team, a, [&](int r) { return rows.place[r]; });
    sound = rows.sound;
  }
  return sound;
}

template <int COUNT>
__device__ void solve_columns(Matrix& a, Scalar (&x)[COUNT][N]) {
  const auto entry = [&](int i, int j) { return a(i, j); };
  if (KIND != UPPER) substitute<true, KIND != LOWER && KIND != DEFINITE>(x, entry);
  if (KIND == DEFINITE) __syncwarp();  // This keeps the compiler from holding L for the next sweep.
  if (KIND == DEFINITE)
    substitute<false, false>(x, [&](int i, int j) { return conjugated(a(j, i)); });
  else if (KIND != LOWER)
    substitute<false, false>(x, entry);
}

__device__ inline Real size_of(const Scalar (&x)[N]) {
  Real sum = 0;
  UNROLLED(i, N) sum += magnitude(x[i]);
  return sum;
}

#if KIND == 6
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    inv(const __grid_constant__ Batch batch, const __grid_constant__ Operand given, Scalar* out) {
  static_assert(KIND == INVERSE);
  __shared__ Matrix all_tiles[WARPS][TEAMS];
  __shared__ unsigned char all_origins[WARPS][TEAMS][N];
  const Team team(batch);
  if (team.is_idle()) return;
  const auto tiles = all_tiles[team.warp];
  const auto origins = all_origins[team.warp][team.number];
  Matrix& a = tiles[team.number];
  load(team, given, tiles);
  const Real norm = one_norm(team, a);
  bool sound = factor(team, a, origins, false, false);

  // Column j of U^-1 L^-1 is the inverse's column origins[j].
  Scalar x[SLOTS][N];
  UNROLLED(slot, SLOTS)
    UNROLLED(i, N) x[slot][i] = Scalar(i == slot * LANES + team.member);
  solve_columns(a, x);
  __syncwarp();
  EACH(j) {
    sound &= is_well_conditioned(norm, size_of(x[slot]));
    const int column = origins[j];
    UNROLLED(i, N) a(i, column) = x[slot][i];
  }
  team.doubt_unless(sound);
  store<N, N>(team, out, [&](int t, int i, int j) { return tiles[t](i, j); });
}
#else
// The blocks along y share the `k` right-hand sides, `span` to each.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    solve(const __grid_constant__ Batch batch, const __grid_constant__ Operand given,
          const __grid_constant__ Operand b, Index k, Index span, Index conjugate, Index unit,
          Scalar* out) {
  constexpr bool PIVOTS = !TRIANGULAR && KIND != DEFINITE;
  constexpr int EXTRA = TRIANGULAR ? 0 : PROBES, COUNT = (EXTRA + LANES) / LANES;
  __shared__ Matrix tiles[WARPS][TEAMS];
  __shared__ unsigned char all_origins[WARPS][TEAMS][N];
  const Team team(batch);
  if (team.is_idle()) return;
  const auto origins = all_origins[team.warp][team.number];
  Matrix& a = tiles[team.warp][team.number];
  load(team, given, tiles[team.warp]);
  if (!TRIANGULAR && KIND != GENERAL) mirror(team, a);
  const Real norm = TRIANGULAR ? 0 : one_norm(team, a);
  bool sound = factor(team, a, origins, conjugate, unit);

  // The probes follow the caller's columns. If they look bad, the identity's columns follow them,
  // and give the exact condition number.
  const Index start = blockIdx.y * span;
  const int own = min(span, k - start);
  const Scalar* sides = b.base + b.offset(team.matrix) + start * b.column;
  out += team.matrix * N * k + start;
#pragma unroll 1
  for (int first = 0, end = own + EXTRA; first < end; first += COUNT * LANES) {
    Scalar x[COUNT][N];
    UNROLLED(c, COUNT) {
      const int column = first + c * LANES + team.member, probe = column - own;
      UNROLLED(i, N) {
        x[c][i] = Scalar(TRIANGULAR      ? 0
                         : probe < EXTRA ? probe_entry(probe, i)
                                         : probe - EXTRA == i);
        if (probe < 0) x[c][i] = sides[(PIVOTS ? origins[i] : i) * b.row + column * b.column];
      }
    }
    UNROLLED(c, COUNT) sound &= is_safe_side(size_of(x[c]));
    solve_columns(a, x);

    bool suspect = false;
    UNROLLED(c, COUNT) {
      const int column = first + c * LANES + team.member, probe = column - own;
      const Real size = size_of(x[c]);
      if (probe < 0) {
        sound &= is_finite(size);
        if (team.owns())
          UNROLLED(i, N) out[i * k + column] = x[c][i];
      } else if (probe < EXTRA) {
        suspect |= !is_well_conditioned(norm, size * PROBE_MARGIN);
      } else if (!TRIANGULAR) {
        sound &= is_well_conditioned(norm, size);
      }
    }
    if (__any_sync(WHOLE_WARP, suspect)) end = own + EXTRA + N;
    __syncwarp();  // This keeps the compiler from holding the whole tile in registers.
  }
  team.doubt_unless(sound);
}
#endif
