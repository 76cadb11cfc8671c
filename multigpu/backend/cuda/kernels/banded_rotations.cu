// The careful path for long systems, in parallel: Wright's structured QR, as in
// batched/orthogonal.py, which no singular part of a system can stop.
//
// Row i ties the SIDE unknowns around it to those around the next row. A thread merges RUN ties
// into one, and that repeats in levels until one tie is left, whose two ends are the same. A
// system that is not periodic is one whose corners are zero.
#include "systems.cuh"

constexpr int SIDE = 2 * REACH;

// Each equation has the coefficients of the unknowns on the left, those on the right, and a value.
struct Tie {
  Scalar at[SIDE][2 * SIDE + 1];
};
// This is a triangle for the unknowns between two ties, followed by the columns of a tie.
struct Link {
  Scalar at[SIDE][3 * SIDE + 1];
};
struct Unknowns {
  Scalar at[SIDE];
};

// Each of the `chosen` systems has `length` ties. At the first level these are its rows.
struct Level {
  const Index* chosen;
  Tie* ties;
  Unknowns* unknowns;
  unsigned char* flags;  // Each system has two: for being doubtful, and for not being finite.
  Index count, length;
  double floor;
};

__device__ inline Tie tie_of_row(const System& system, Index i, unsigned char* flags) {
  Scalar row[DIAGONALS + 1];
  Real largest = SMALLEST_NORMAL;
  bool finite = true;
  UNROLLED(k, DIAGONALS + 1) {
    const Index column = k < DIAGONALS ? i + k - REACH : i;
    const bool exists = system.all.periodic || (0 <= column && column < system.all.n);
    finite &= is_finite(row[k] = exists ? system.at(k, i) : Scalar(0));
    if (k < DIAGONALS) largest = fmax(largest, magnitude(row[k]));
  }
  const Real scale = scalbn(Real(1), -ilogb(fmin(largest, 1 / SMALLEST_NORMAL)));
  Tie tie = {};
  UNROLLED(k, SIDE) tie.at[0][k] = row[k] * scale;
  tie.at[0][2 * SIDE - 1] = row[SIDE] * scale, tie.at[0][2 * SIDE] = row[RIGHT_SIDE] * scale;
  UNROLLED(k, SIDE - 1) tie.at[k + 1][k + 1] = Scalar(1), tie.at[k + 1][SIDE + k] = Scalar(-1);
  if (!finite) flags[1] = 1, tie.at[0][2 * SIDE] = Scalar(not_a_number());
  return tie;
}

// `left` becomes the tie across both. Returns what gives the unknowns between them.
__device__ inline Link merge(Tie& left, const Tie& right) {
  Scalar work[2 * SIDE][3 * SIDE + 1] = {};
  UNROLLED(i, SIDE) {
    UNROLLED(j, SIDE) {
      work[i][j] = left.at[i][SIDE + j], work[i][SIDE + j] = left.at[i][j];
      work[SIDE + i][j] = right.at[i][j], work[SIDE + i][2 * SIDE + j] = right.at[i][SIDE + j];
    }
    work[i][3 * SIDE] = left.at[i][2 * SIDE], work[SIDE + i][3 * SIDE] = right.at[i][2 * SIDE];
  }
  UNROLLED(k, SIDE)
    UNROLLED(i, 2 * SIDE)
      if (i > k) {
        const Real square = squared_modulus(work[k][k]) + squared_modulus(work[i][k]);
        const bool idle = square < SMALLEST_NORMAL || magnitude(work[i][k]) == 0;
        const Real inverse = rsqrt(square);
        const Scalar c = idle ? Scalar(1) : work[k][k] * inverse,
                     s = idle ? Scalar(0) : work[i][k] * inverse;
        UNROLLED(j, 3 * SIDE + 1)
          if (j >= k) {
            const Scalar upper = work[k][j], lower = work[i][j];
            work[k][j] = multiply_add(conjugated(c), upper, conjugated(s) * lower);
            work[i][j] = multiply_add(c, lower, -(s * upper));
          }
      }
  Link link;
  UNROLLED(i, SIDE)
    UNROLLED(j, 3 * SIDE + 1) {
      link.at[i][j] = work[i][j];
      if (j >= SIDE) left.at[i][j - SIDE] = work[SIDE + i][j];
    }
  return link;
}

__device__ inline Unknowns between(const Link& link, const Unknowns& left, const Unknowns& right,
                                   Real floor, bool& sound) {
  Unknowns x;
  UNROLLED(step, SIDE) {
    const int i = SIDE - 1 - step;
    Scalar sum = link.at[i][3 * SIDE];
    UNROLLED(j, SIDE) {
      sum = multiply_add(-link.at[i][SIDE + j], left.at[j], sum);
      sum = multiply_add(-link.at[i][2 * SIDE + j], right.at[j], sum);
      if (j > i) sum = multiply_add(-link.at[i][j], x.at[j], sum);
    }
    x.at[i] = sum * quick_reciprocal(link.at[i][i]);
    sound &= magnitude(link.at[i][i]) > floor && is_finite(x.at[i]);
  }
  return x;
}

// One thread's ties.
struct Run {
  const Level& level;
  Index parts, me, number, start;
  int size;

  __device__ explicit Run(const Level& level)
      : level(level), parts((level.length + RUN - 1) / RUN) {
    me = Index(blockIdx.x) * blockDim.x + threadIdx.x, number = me / parts,
    start = me % parts * RUN;
    size = min(level.length - start, Index(RUN));
  }
  __device__ Tie tie(const System& system, int r) const {
    if (level.ties) return level.ties[number * level.length + start + r];
    return tie_of_row(system, start + r, level.flags + 2 * number);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    condense(const __grid_constant__ Systems systems, const __grid_constant__ Level level,
             Tie* out) {
  const Run run(level);
  if (run.number >= level.count) return;
  const System system(systems, level.chosen[run.number]);
  Tie tie = run.tie(system, 0);
#pragma unroll 1
  for (int r = 1; r < run.size; ++r) merge(tie, run.tie(system, r));
  out[run.me] = tie;
}

// From the unknowns at the start of each run, this finds the rest. The last level has one run, and
// finds those too. Merging again costs less than storing the links would.
extern "C" __global__ void __launch_bounds__(THREADS)
    expand(const __grid_constant__ Systems systems, const __grid_constant__ Level level,
           const Unknowns* starts) {
  const Run run(level);
  if (run.number >= level.count) return;
  const System system(systems, level.chosen[run.number]);
  Link links[RUN];
  Tie tie = run.tie(system, 0);
#pragma unroll 1
  for (int r = 1; r < run.size + !starts; ++r) {
    if (r == run.size)
      UNROLLED(i, SIDE)
        UNROLLED(j, SIDE) tie.at[i][SIDE + j] = tie.at[i][SIDE + j] + tie.at[i][j];
    links[r - 1] = merge(tie, r < run.size ? run.tie(system, r) : Tie{});
  }

  bool sound = true;
  const Unknowns first =
      starts ? starts[run.me] : between(links[run.size - 1], {}, {}, level.floor, sound);
  Unknowns x = starts ? starts[run.number * run.parts + (run.me + 1) % run.parts] : first;
#pragma unroll 1
  for (int r = run.size - 1; r >= 0; --r) {
    x = r ? between(links[r - 1], first, x, level.floor, sound) : first;
    if (level.ties)
      level.unknowns[run.number * level.length + run.start + r] = x;
    else
      system.at(SOLUTION, run.start + r) = x.at[REACH];
  }
  if (!sound) level.flags[2 * run.number] = 1;
}
