// LU and Cholesky of a matrix whose rows are in a team's registers, and substitution.
#include "stacks/teams.cuh"

// With its loops ROLLED, a kernel compiles in a tenth of the time, and keeps its rows in local
// memory.
#if ROLLED
#undef UNROLLED
#undef UNROLLED_FROM
#define UNROLLED_FROM(i, first, end) _Pragma("unroll 1") for (int i = (first); i < (end); ++i)
#define UNROLLED(i, count) UNROLLED_FROM(i, 0, count)
#endif

// Candidates for a pivot compare as integers, of which the lowest BITS name the row's place, so
// that the first row wins a tie. NaN wins too. An exact key keeps over 40 bits of the entry, and
// the other at least 15, which is as stable but may let a multiplier pass 1 by 0.003%.
template <int BITS>
__device__ unsigned long long exact_key(Scalar x, int place) {
  constexpr unsigned long long PLACES = (1 << BITS) - 1;
  return (__double_as_longlong(magnitude(x)) | PLACES) - place;
}
__device__ inline unsigned rough_key(Scalar x, int place) {
  const Real size = magnitude(x);
  return (unsigned(IS_DOUBLE ? __double2hiint(size) : __float_as_int(size)) | 31) - place;
}

// Gaussian elimination with partial pivoting. No row moves: each only notes the place to which
// LAPACK's swaps would have taken it.
template <int ROWS, int COLUMNS>
struct Elimination : Rows<ROWS, COLUMNS> {
  using Rows<ROWS, COLUMNS>::at;
  using Rows<ROWS, COLUMNS>::SLOTS;
  int place[SLOTS];
  bool sound = true;

  __device__ explicit Elimination(const Team& team) {
    UNROLLED(r, SLOTS) place[r] = this->exists(team, r) ? this->index(team, r) : -1;
  }

  // The member that holds a row, and for each of this lane's slots whether that row is in it.
  struct Found {
    int holder;
    bool mine[SLOTS];
  };
  __device__ Found find(const Team& team, int wanted) const {
    Found row;
    bool any = false;
    UNROLLED(r, SLOTS) any |= row.mine[r] = place[r] == wanted;
    row.holder = __ffs(team.ballot(any)) - 1;
    return row;
  }
  // In its holder, this is the row's entry j.
  __device__ Scalar own(const Found& row, int j) const {
    Scalar x = at[0][j];
    UNROLLED_FROM(r, 1, SLOTS)
      if (row.mine[r]) x = at[r][j];
    return x;
  }

  // This leaves L and U in the rows. `diagonal(k, pivot, its inverse, whether it was swapped)`
  // gives what takes the pivot's place.
  template <int STEPS, bool EXACT, class Diagonal>
  __device__ void run(const Team& team, Diagonal diagonal) {
    UNROLLED(k, STEPS) {
      const int winner = choose<EXACT>(team, k);
      const Found row = find(team, winner);
      const auto of_pivot_row = [&](int j) { return team.from(own(row, j), row.holder); };
      const Scalar pivot = of_pivot_row(k);
      const Scalar inverse = EXACT ? reciprocal(pivot) : quick_reciprocal(pivot);
      const Scalar kept = diagonal(k, pivot, inverse, winner != k);
      sound &= is_moderate(magnitude(pivot));

      Scalar multiplier[SLOTS];
      UNROLLED(r, SLOTS) {
        place[r] = row.mine[r] ? k : place[r] == k ? winner : place[r];
        if (EXACT) sound &= place[r] <= k || magnitude(at[r][k]) <= magnitude(pivot);
        multiplier[r] = place[r] > k ? at[r][k] * inverse : Scalar(0);
        if (place[r] >= k) at[r][k] = row.mine[r] ? kept : multiplier[r];
      }
      UNROLLED_FROM(j, k + 1, COLUMNS) {
        const Scalar u = of_pivot_row(j);
        UNROLLED(r, SLOTS) at[r][j] = multiply_add(-multiplier[r], u, at[r][j]);
      }
    }
  }

  // Returns the place of the largest entry in column k, from row k on.
  template <bool EXACT>
  __device__ int choose(const Team& team, int k) const {
    unsigned long long exact = 0;
    unsigned rough = 0;
    UNROLLED(r, SLOTS)
      if (place[r] >= k) {
        exact = max(exact, exact_key<5>(at[r][k], place[r]));
        rough = max(rough, rough_key(at[r][k], place[r]));
      }
    return 31 - ((EXACT ? unsigned(team.largest(exact)) : team.largest(rough)) & 31);
  }
};

// This overwrites the lower triangle with L, and spoils the upper one. With INVERTED the diagonal
// holds its reciprocals. Returns whether all that this lane saw was sound.
template <bool INVERTED, int ORDER>
__device__ bool factor_definite(const Team& team, Rows<ORDER, ORDER>& a) {
  constexpr int SLOTS = Rows<ORDER, ORDER>::SLOTS;
  bool sound = true;
  UNROLLED(k, ORDER) {
    const bool on_diagonal = team.member == k % LANES;
    const Real pivot = team.from(real_part(as_diagonal(a.at[k / LANES][k])), k % LANES);
    const Real root = quick_root(pivot), inverse = quick_reciprocal(root);
    sound &= is_moderate(pivot);
    UNROLLED(r, SLOTS)
      if (r >= k / LANES) a.at[r][k] = a.at[r][k] * inverse;
    if (on_diagonal) a.at[k / LANES][k] = Scalar(INVERTED ? inverse : root);
    UNROLLED_FROM(j, k + 1, ORDER) {
      const Scalar l = conjugated(team.from(a.at[j / LANES][k], j % LANES));
      UNROLLED(r, SLOTS)
        if (r >= j / LANES) a.at[r][j] = multiply_add(-a.at[r][k], l, a.at[r][j]);
    }
  }
  return sound;
}

// Each lane solves for columns of its own, with the triangle entry(i, j), whose diagonal holds
// reciprocals unless it is UNIT.
template <bool LOWER, bool UNIT, int COUNT, int ORDER, class Entry>
__device__ void substitute(Scalar (&x)[COUNT][ORDER], Entry entry) {
  UNROLLED(step, ORDER) {
    const int i = LOWER ? step : ORDER - 1 - step;
    UNROLLED(earlier, step) {
      const int j = LOWER ? earlier : ORDER - 1 - earlier;
      const Scalar a = -entry(i, j);
      UNROLLED(c, COUNT) x[c][i] = multiply_add(a, x[c][j], x[c][i]);
    }
    if (!UNIT)
      UNROLLED(c, COUNT) x[c][i] = x[c][i] * entry(i, i);
  }
}
