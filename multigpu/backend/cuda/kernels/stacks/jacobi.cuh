// Jacobi's rotations, and the order in which pairs meet.
#include "stacks/teams.cuh"

constexpr int MOST_SWEEPS = 40;

// The geometric mean of two moduli, to within 7%, from the mean of their bits.
__device__ inline float rough_mean(float x, float y) {
  return __int_as_float((__float_as_int(fabs(x)) >> 1) + (__float_as_int(fabs(y)) >> 1));
}
__device__ inline double rough_mean(double x, double y) {
  return __hiloint2double((__double2hiint(fabs(x)) >> 1) + (__double2hiint(fabs(y)) >> 1), 0);
}

// An entry is judged beside its own two diagonal entries, which keeps the small eigenvalues of a
// graded matrix (Demmel and Veselic, SIAM J. Matrix Anal. Appl. 13, 1992).
__device__ inline bool is_negligible(Scalar off, Real first, Real second, Real tolerance) {
  return magnitude(off) <= fma(tolerance, rough_mean(first, second), 4 * SMALLEST_NORMAL);
}

// The columns (p, q) become (c p - conj(s) q, s p + c q).
struct alignas(2 * sizeof(Scalar) > 16 ? 16 : 2 * sizeof(Scalar)) Rotation {
  Scalar s;
  Real c;

  // The rotation that makes [[first, off], [conj(off), second]] diagonal, which moves `shift` from
  // the first eigenvalue to the second.
  __device__ static Rotation of(Scalar off, Real first, Real second, bool skipped, Real& shift) {
    shift = 0;
    if (skipped) return {Scalar(0), 1};
    Real gap = Real(0.5) * (second - first);
    const Real unit = power_of_two<Real>(-exponent_of(fabs(gap) + magnitude(off)));
    const Scalar scaled = off * unit;
    gap *= unit;
    const Real radius = quick_root(fma(gap, gap, squared_modulus(scaled)));
    const Scalar tangent = scaled * quick_reciprocal(gap + copysign(radius, gap));
    const Real secant_squared = 1 + squared_modulus(tangent);
    Real c = rsqrt(secant_squared);
    c = fma(fma(-secant_squared * c, c, Real(1)), Real(0.5) * c, c);
    shift = real_part(tangent * conjugated(off));
    return {tangent * c, c};
  }

  __device__ Scalar first(Scalar p, Scalar q) const {
    return multiply_add(-conjugated(s), q, p * c);
  }
  __device__ Scalar second(Scalar p, Scalar q) const { return multiply_add(s, p, q * c); }
};

// In a tournament of an even `count` of players, the places 2 k and 2 k + 1 meet. Place 0 stays,
// and the others turn in a ring. This is where the player at `place` is so many `rounds` later.
__device__ constexpr int moved(int place, int rounds, int count) {
  const int ring = count - 1;
  int along = (place % 2 ? ring - 1 - place / 2 : place / 2 - 1) + rounds;
  along -= along >= ring ? ring : 0;
  return place == 0 ? 0 : along < count / 2 - 1 ? 2 * along + 2 : 2 * (ring - 1 - along) + 1;
}

// How many of the first COUNT members have a value that comes before this one's.
template <int COUNT>
__device__ int rank_of(const Team& team, Real value) {
  int rank = 0;
  UNROLLED(j, COUNT) {
    const Real other = team.from(value, j);
    rank += other < value || (other == value && j < team.member);
  }
  return rank;
}

// One-sided Jacobi squares the entries, so the largest is first brought to just below the square
// root of the dtype's limit.
__device__ inline Real scale_for_squares(Real largest) {
  if (!is_moderate(largest)) return 1;
  return power_of_two<Real>((IS_DOUBLE ? 500 : 52) - exponent_of(largest));
}

// A column whose squared length has fallen below this is taken for zero. Its rounding errors would
// otherwise shrink for ever, or its products underflow.
__device__ inline Real vanishing_square(Real original) {
  constexpr Real CUBE = EPSILON * EPSILON * EPSILON;
  return max(original * CUBE * CUBE, SMALLEST_NORMAL / (EPSILON * EPSILON));
}

// After a sweep of rotations that are all this slight, the columns are orthogonal.
__device__ inline bool is_slight(const Rotation& rotation, Scalar off, Real first, Real second) {
  constexpr Real SLIGHT = IS_DOUBLE ? 0x1p-29 : 0x1p-15;
  return magnitude(rotation.s) <= SLIGHT && is_negligible(off, first, second, SLIGHT);
}
