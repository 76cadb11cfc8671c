// The SVD of M x N matrices by one-sided Jacobi, and what follows from it.
//
// The work is on the matrix or its transpose, whichever is tall. Member j holds column j of that,
// and of the product of the rotations.
#include "stacks/jacobi.cuh"

// These are the values of JOB, and of `SvdJob` in fused/programs.py.
enum { VALUES, VECTORS, LEAST_SQUARES };
constexpr bool WIDE = M < N;
constexpr int LONG = WIDE ? N : M, SHORT = WIDE ? M : N, EVEN = SHORT + SHORT % 2;

struct Factors {
  Tile<M, N> large[TEAMS];          // A, and then U if A is tall, or else V^H
  Tile<SHORT, SHORT> small[TEAMS];  // V^H if A is tall, or else the transpose of U
  Real values[TEAMS][SHORT];

  __device__ Scalar& tall(int t, int i, int j) { return WIDE ? large[t](j, i) : large[t](i, j); }
  __device__ Scalar u(int t, int i, int j) { return WIDE ? small[t](j, i) : large[t](i, j); }
  __device__ Scalar vh(int t, int i, int j) { return WIDE ? large[t](i, j) : small[t](i, j); }
};

template <int COUNT>
__device__ Real squared_length(const Scalar (&x)[COUNT]) {
  Real sums[2] = {0, 0};
  UNROLLED(i, COUNT) sums[i % 2] += squared_modulus(x[i]);
  return sums[0] + sums[1];
}

// Returns whether this member's column needs another sweep.
__device__ inline bool sweep(const Team& team, Scalar (&a)[LONG], Scalar (&v)[SHORT],
                             Real vanishing, bool active) {
  const Real tolerance = (1 + sqrt(Real(LONG)) / 2) * EPSILON;
  bool again = false;
#pragma unroll 1
  for (int round = 0; round < EVEN - 1; ++round) {
    const int place = team.member < EVEN ? moved(team.member, round, EVEN) : 0;
    const int partner = moved(place ^ 1, EVEN - 1 - round, EVEN);
    const bool is_first = place % 2 == 0;
    Scalar other[LONG], sums[2] = {Scalar(0), Scalar(0)};
    UNROLLED(i, LONG) {
      other[i] = team.from(a[i], partner);
      sums[i % 2] = multiply_add(conjugated(a[i]), other[i], sums[i % 2]);
    }
    const Scalar off = team.from(sums[0] + sums[1], is_first ? team.member : partner);
    Real own = squared_length(a);
    if (own < vanishing) own = 0;
    const Real others = team.from(own, partner);
    const Real first = is_first ? own : others, second = is_first ? others : own;
    const bool skipped =
        !active || own == 0 || others == 0 || is_negligible(off, first, second, tolerance);
    if (__all_sync(WHOLE_WARP, skipped)) continue;

    Real shift;
    const Rotation rotation = Rotation::of(off, first, second, skipped, shift);
    again |= !skipped && !is_slight(rotation, off, first, second);
    const Scalar weight = is_first ? -conjugated(rotation.s) : rotation.s;
    UNROLLED(i, LONG) a[i] = multiply_add(weight, other[i], a[i] * rotation.c);
    if (JOB != VALUES)
      UNROLLED(i, SHORT) v[i] = multiply_add(weight, team.from(v[i], partner), v[i] * rotation.c);
  }
  return again;
}

// The columns from `found` on belong to zero singular values. Each becomes the unit vector that
// is furthest from the columns before it, made orthogonal to them.
__device__ inline void complete(const Team& team, Factors& factors, int found) {
  constexpr int SLOTS = (LONG + LANES - 1) / LANES;
  const auto entry = [&](int r, int j) {
    const int i = r * LANES + team.member;
    return i < LONG ? factors.tall(team.number, i, j) : Scalar(0);
  };
  for (int j = 0; j < SHORT; ++j) {
    if (__all_sync(WHOLE_WARP, j < found)) continue;
    unsigned best = 0;
    UNROLLED(r, SLOTS) {
      const int i = r * LANES + team.member;
      Real distance = 2;
      for (int c = 0; c < j; ++c) distance -= squared_modulus(entry(r, c));
      if (i < LONG) best = max(best, unsigned(distance * 1024) << 5 | (31 - i));
    }
    const int chosen = 31 - (team.largest(best) & 31);
    Scalar x[SLOTS];
    UNROLLED(r, SLOTS) x[r] = Scalar(r * LANES + team.member == chosen);
    for (int twice = 0; twice < 2 * j; ++twice) {
      Scalar dot = Scalar(0);
      UNROLLED(r, SLOTS) dot = multiply_add(conjugated(entry(r, twice % j)), x[r], dot);
      dot = team.sum(dot);
      UNROLLED(r, SLOTS) x[r] = multiply_add(-dot, entry(r, twice % j), x[r]);
    }
    const Real scale = 1 / sqrt(team.sum(squared_length(x)));
    UNROLLED(r, SLOTS)
      if (const int i = r * LANES + team.member; j >= found && i < LONG)
        factors.tall(team.number, i, j) = x[r] * scale;
  }
}

// This fills in `factors`, and writes the singular values to `s`.
__device__ inline void decompose(const Team& team, const Operand& given, Factors& factors,
                                 Real* s) {
  const int t = team.number, j = team.member;
  load(team, given, factors.large);
  Scalar a[LONG], v[SHORT];
  Real size = 0;
  UNROLLED(i, LONG) size += magnitude(a[i] = j < SHORT ? factors.tall(t, i, j) : Scalar(0));
  size = team.sum(size);
  const bool sound = size == 0 || is_moderate(size);
  const Real scale = scale_for_squares(size);
  UNROLLED(i, LONG) a[i] = a[i] * scale;
  UNROLLED(i, SHORT) v[i] = Scalar(i == j);

  const Real vanishing = vanishing_square(squared_length(a));
  bool active = sound;
  for (int sweeps = 0; sweeps < MOST_SWEEPS && __any_sync(WHOLE_WARP, active); ++sweeps)
    active = team.ballot(sweep(team, a, v, vanishing, active));
  team.doubt_unless(sound && !active);

  // Rounding errors have stretched a column of A and the same column of V alike.
  const Real square = squared_length(a), length = square < vanishing ? 0 : sqrt(square);
  const Real shrink = JOB == VALUES ? 1 : fma(Real(-0.5), squared_length(v), Real(1.5));
  const Real value = length * shrink / scale;
  const int rank = rank_of<SHORT>(team, -value), found = __popc(team.ballot(value > 0));
  if (j < SHORT) {
    if (s && team.owns()) s[team.matrix * SHORT + rank] = value;
    factors.values[t][rank] = value;
  }
  if (JOB == VALUES) return;
  if (j < SHORT) {
    const Real inverse = value > 0 ? 1 / length : 0;
    UNROLLED(i, LONG) factors.tall(t, i, rank) = a[i] * inverse;
    UNROLLED(i, SHORT) factors.small[t](rank, i) = conjugated(v[i]) * shrink;
  }
  __syncwarp();
  if (JOB == VECTORS) complete(team, factors, found);
}

#if JOB < 2
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    svd(const __grid_constant__ Batch batch, const __grid_constant__ Operand a, Real* s, Scalar* u,
        Scalar* vh) {
  __shared__ Factors all_factors[WARPS];
  const Team team(batch);
  if (team.is_idle()) return;
  Factors& factors = all_factors[team.warp];
  decompose(team, a, factors, s);
  if (JOB == VECTORS) {
    store<M, SHORT>(team, u, [&](int t, int i, int j) { return factors.u(t, i, j); });
    store<SHORT, N>(team, vh, [&](int t, int i, int j) { return factors.vh(t, i, j); });
  }
}
#else
// Without `residuals` the right-hand sides are the identity's, so x is the pseudo-inverse. The
// blocks along y share the `k` right-hand sides, `span` to each.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    lstsq(const __grid_constant__ Batch batch, const __grid_constant__ Operand a,
          const __grid_constant__ Operand b, Index k, Index span, double cutoff, Scalar* out,
          Real* residuals, Index* ranks, Real* s) {
  __shared__ Factors all_factors[WARPS];
  const Team team(batch);
  if (team.is_idle()) return;
  Factors& factors = all_factors[team.warp];
  decompose(team, a, factors, s);
  if (!team.owns()) return;

  const int t = team.number;
  int rank = 0;
  UNROLLED(j, SHORT) rank += factors.values[t][j] > cutoff * factors.values[t][0];
  if (ranks) ranks[team.matrix] = rank;
  const Scalar* sides = b.base + b.offset(team.matrix);
  for (Index c = blockIdx.y * span + team.member; c < min(k, (blockIdx.y + 1) * span); c += LANES) {
    Scalar r[M], x[N];
    Real size = 0, size_of_x = 0;
    UNROLLED(i, M)
      size += magnitude(r[i] = residuals ? sides[i * b.row + c * b.column] : Scalar(i == c));
    UNROLLED(i, N) x[i] = Scalar(0);
#pragma unroll 1
    for (int j = 0; j < rank; ++j) {
      Scalar dot = Scalar(0);
      UNROLLED(i, M) dot = multiply_add(conjugated(factors.u(t, i, j)), r[i], dot);
      UNROLLED(i, M) r[i] = multiply_add(-dot, factors.u(t, i, j), r[i]);
      dot = dot * (1 / factors.values[t][j]);
      UNROLLED(i, N) x[i] = multiply_add(dot, conjugated(factors.vh(t, j, i)), x[i]);
    }
    UNROLLED(i, N) size_of_x += magnitude(out[(team.matrix * N + i) * k + c] = x[i]);
    if (residuals) residuals[team.matrix * k + c] = squared_length(r);
    team.doubt_unless(is_safe_side(size) && is_finite(size_of_x));
  }
}
#endif
