// One thread's share of a system: up to ROWS neighbouring block rows, eliminated without pivoting
// down to one equation between the last unknowns of neighbouring partitions.
//
// Partitions always form a ring. If the system is not periodic, the links that close it are zero.
#include "blocks.cuh"
#include "runs.cuh"

// A solution is accepted if each residual is below this, relative to its row and to the solution,
constexpr Real RESIDUAL_LIMIT = 8 * SIDE * EPSILON;
// or below this, where the solution decays until it underflows.
constexpr Real UNDERFLOW_LIMIT = 16 * SMALLEST_NORMAL;

struct Partition {
  static constexpr int LAST = ROWS - 1, SLOTS = ROWS * SIDE;
  typedef Vector Unknowns[ROWS];

  Run<SLOTS> run;  // its leading unused rows only pass on the unknown before the partition
  Row row[ROWS];
  Link link[LAST];
  bool doubtful = false;

  // Partitions differ in length by a row at most.
  __device__ static Run<SLOTS> place(const Systems& systems, const Tiling& tiling, Index flat,
                                     Index p, Scalar* stages) {
    const int unused = ROWS - int(tiling.quotient) - (p < tiling.remainder);
    const Index start = p * tiling.quotient + min(p, tiling.remainder) - unused;
    return {systems, flat, start * SIDE, unused * SIDE, stages};
  }
  __device__ bool uses(int i) const { return i * SIDE >= run.first; }

  __device__ void load(const System& system) {
    // Entries that point outside are ignored, and may not exist.
    const int above = system.all.periodic ? REACH : min(run.start, Index(REACH));
    const int below =
        system.all.periodic ? SLOTS + REACH : min(system.all.n - run.start, Index(SLOTS + REACH));
    const auto inside = [&](int operand) {
      const int offset = operand == RIGHT_SIDE ? 0 : operand - REACH;
      return [=](int slot) {
        if (FULL && slot + offset >= 0 && slot + offset < SLOTS) return true;
        return offset < 0 ? slot + offset + above >= 0 : offset == 0 || slot + offset < below;
      };
    };
    Scalar values[DIAGONALS + 1][SLOTS];
    UNROLLED(k, DIAGONALS + 1) run.fetch(system, k, values[k], inside(k));
    UNROLLED(k, DIAGONALS + 1) run.deal(values[k], inside(k));

    UNROLLED(r, ROWS)
      UNROLLED(i, SIDE) {
        const int slot = r * SIDE + i;
        row[r].b.at[i][0] = values[RIGHT_SIDE][slot];
        UNROLLED(side, 3)
          UNROLLED(j, SIDE) {
            const int k = REACH + SIDE * (side - 1) + j - i;
            row[r].block(side - 1).at[i][j] = 0 <= k && k < DIAGONALS ? values[k][slot] : Scalar(0);
          }
        if (!run.holds(slot)) row[r].d.at[i][i] = Scalar(1);
        if (!uses(r)) row[r].a.at[i][i] = Scalar(-1);
      }
  }

  // Links each inner unknown to the one before the partition and to the next one. Returns the
  // first unknown in terms of the one before the partition and the partition's last.
  __device__ Link eliminate(Real floor) {
    UNROLLED(i, LAST) {
      Row r = row[i];
      if (i > 0) {
        const Link& above = link[i - 1];
        r = {minus(r.a, above.left), minus(r.d, r.a, above.right), r.c,
             minus(r.b, r.a, above.value)};
      }
      const Divisor divisor(r.d);
      doubtful |= divisor.is_doubtful(row[i].d, floor);
      link[i] = r.normalized(divisor);
    }
    Link first = link[LAST - 1];
    if (!uses(LAST - 1)) first = {Block::diagonal(0), Block::diagonal(-1), Vector::diagonal(0)};
#pragma unroll
    for (int i = LAST - 2; i >= 0; --i)
      if (uses(i))
        first = {minus(link[i].left, link[i].right, first.left), minus(link[i].right, first.right),
                 minus(link[i].value, link[i].right, first.value)};
    return first;
  }

  // The last row, as an equation between the last unknowns of this and the adjacent partitions.
  __device__ Row interface(const Link& first_of_next) const {
    return row[LAST].without(link[LAST - 1], first_of_next);
  }

  // Fills in x, and returns the partition's first unknown.
  __device__ Vector back_substitute(const Vector& before, const Vector& last, Unknowns& x) const {
    Vector first = x[LAST] = last;
#pragma unroll
    for (int i = LAST - 1; i >= 0; --i) {
      x[i] = link[i].solve(before, x[i + 1]);
      if (uses(i)) first = x[i];
    }
    return first;
  }

  // Whether every residual is small beside a solution of this size. NaN and infinity are not.
  __device__ bool is_solved(const Vector& before, const Unknowns& x, const Vector& after,
                            Real size) const {
    const Real allowed = fma(RESIDUAL_LIMIT, size, UNDERFLOW_LIMIT);
    // Tiny rows can underflow beside a solution that is far from it, and then need scaling.
    const Real least = size > UNDERFLOW_LIMIT / EPSILON * Real(0x1p30) ? UNDERFLOW_LIMIT : 0;
    bool solved = true;
    UNROLLED(r, ROWS) {
      const Row& equation = row[r];
      Vector residual = minus(equation.b, equation.a, r > 0 ? x[r - 1] : before);
      residual = minus(minus(residual, equation.d, x[r]), equation.c, r < LAST ? x[r + 1] : after);
      UNROLLED(i, SIDE) {
        Real weight = 0;
        UNROLLED(j, SIDE) {
          const Real part = magnitude(equation.a.at[i][j]) + magnitude(equation.d.at[i][j]) +
                            magnitude(equation.c.at[i][j]);
          weight = j ? weight + part : part;
        }
        solved &= fma(-allowed, weight, magnitude(residual.at[i][0])) <= UNDERFLOW_LIMIT;
        solved &= allowed * weight >= least;
      }
    }
    return solved;
  }

  __device__ Level drive() const {
    Level level = 0;
    UNROLLED(r, ROWS)
      UNROLLED(i, SIDE) {
        unsigned weight = 0;
        UNROLLED(j, SIDE)
          weight = max(max(weight, leading_bits(row[r].a.at[i][j])),
                       max(leading_bits(row[r].d.at[i][j]), leading_bits(row[r].c.at[i][j])));
        level = max(level, level_of(row[r].b.at[i][0], weight));
      }
    return level;
  }

  __device__ void store(const System& system, const Unknowns& x, bool owner) const {
    Scalar values[SLOTS];
    UNROLLED(slot, SLOTS) values[slot] = x[slot / SIDE].at[slot % SIDE][0];
    run.store(system, values, owner);
  }
};

template <int COUNT>
__device__ Real largest_of(const Vector (&x)[COUNT]) {
  Real largest = 0;
  UNROLLED(r, COUNT)
    UNROLLED(i, SIDE) {
      const Real size = magnitude(x[r].at[i][0]);
      if (size > largest) largest = size;
    }
  return largest;
}
