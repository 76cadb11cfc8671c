// The careful path for long systems, in parallel: Wright's structured QR, as in
// batched/orthogonal.py, which no singular part of a system can stop.
//
// Row i ties the SIDE unknowns around it to those around the next row. A thread merges RUN ties
// into one, and that repeats in stages until one tie is left, whose two ends are the same. A
// system that is not periodic is one whose corners are zero.
#include "systems.cuh"

constexpr int SIDE = 2 * REACH;

// Each equation has the coefficients of the unknowns on the right, then those of LEFT unknowns on
// the left, and then a value. Once the left ones are known, they are taken into the value.
template <int LEFT>
struct TieOf {
  static constexpr int VALUE = SIDE + LEFT;
  Scalar at[SIDE][VALUE + 1];
};
typedef TieOf<SIDE> Tie;
// This is a triangle for the unknowns between two ties, followed by the columns of a tie.
template <int LEFT>
struct Link {
  Scalar at[SIDE][2 * SIDE + LEFT + 1];
};
struct Unknowns {
  Scalar at[SIDE];
};

struct Findings {
  unsigned doubtful, undefined, grown;
  Level drive;
};

// Each of the `chosen` systems has `length` ties. At the first stage these are its rows.
struct Stage {
  const Index* chosen;
  Tie* ties;
  Unknowns* unknowns;
  Findings* findings;
  Index count, length;
  double floor;
};

__device__ inline Tie tie_of_row(const System& system, Index i, Findings& findings) {
  Scalar row[DIAGONALS + 1];
  Real largest = SMALLEST_NORMAL;
  bool finite = true;
  UNROLLED(k, DIAGONALS + 1) {
    const Index column = k < DIAGONALS ? i + k - REACH : i;
    const bool exists = system.all.periodic || (0 <= column && column < system.all.n);
    finite &= is_finite(row[k] = exists ? system.at(k, i) : Scalar(0));
    if (k < DIAGONALS) largest = fmax(largest, magnitude(row[k]));
  }
  const Real scale = scale_of_row(largest) * 2;
  Tie tie = {};
  UNROLLED(k, SIDE) tie.at[0][SIDE + k] = row[k] * scale;
  tie.at[0][SIDE - 1] = row[SIDE] * scale, tie.at[0][Tie::VALUE] = row[RIGHT_SIDE] * scale;
  UNROLLED(k, SIDE - 1) tie.at[k + 1][SIDE + k + 1] = Scalar(1), tie.at[k + 1][k] = Scalar(-1);
  if (!finite) findings.undefined = 1, tie.at[0][Tie::VALUE] = Scalar(not_a_number());
  return tie;
}

// `left` becomes the tie across both. Returns what gives the unknowns between them.
template <int LEFT>
__device__ Link<LEFT> merge(TieOf<LEFT>& left, const Tie& right) {
  constexpr int WIDTH = 2 * SIDE + LEFT + 1;
  Scalar work[2 * SIDE][WIDTH] = {};
  UNROLLED(i, SIDE) {
    UNROLLED(j, SIDE) {
      work[i][j] = left.at[i][j];
      work[SIDE + i][j] = right.at[i][SIDE + j], work[SIDE + i][SIDE + j] = right.at[i][j];
    }
    UNROLLED(j, LEFT + 1) work[i][2 * SIDE + j] = left.at[i][SIDE + j];
    work[SIDE + i][WIDTH - 1] = right.at[i][Tie::VALUE];
  }
  UNROLLED(k, SIDE)
    UNROLLED(i, 2 * SIDE)
      if (i > k) {
        const Real square = squared_modulus(work[k][k]) + squared_modulus(work[i][k]);
        const bool idle = square < SMALLEST_NORMAL || magnitude(work[i][k]) == 0;
        const Real inverse = rsqrt(square);
        const Scalar c = idle ? Scalar(1) : work[k][k] * inverse,
                     s = idle ? Scalar(0) : work[i][k] * inverse;
        UNROLLED(j, WIDTH)
          if (j >= k) {
            const Scalar upper = work[k][j], lower = work[i][j];
            work[k][j] = multiply_add(conjugated(c), upper, conjugated(s) * lower);
            work[i][j] = multiply_add(c, lower, -(s * upper));
          }
      }
  Link<LEFT> link;
  UNROLLED(i, SIDE)
    UNROLLED(j, WIDTH) {
      link.at[i][j] = work[i][j];
      if (j >= SIDE) left.at[i][j - SIDE] = work[SIDE + i][j];
    }
  return link;
}

__device__ inline Unknowns between(const Link<0>& link, const Unknowns& right, Real floor,
                                   bool& sound) {
  Unknowns x;
  UNROLLED(step, SIDE) {
    const int i = SIDE - 1 - step;
    Scalar sum = link.at[i][2 * SIDE];
    UNROLLED(j, SIDE) {
      sum = multiply_add(-link.at[i][SIDE + j], right.at[j], sum);
      if (j > i) sum = multiply_add(-link.at[i][j], x.at[j], sum);
    }
    x.at[i] = sum * quick_reciprocal(link.at[i][i]);
    sound &= magnitude(link.at[i][i]) > floor && is_finite(x.at[i]);
  }
  return x;
}

// One thread's ties. Spare threads repeat the last run.
struct Run {
  const Stage& stage;
  Index parts, me, number, start;
  int size;

  __device__ explicit Run(const Stage& stage)
      : stage(stage), parts((stage.length + RUN - 1) / RUN) {
    me = min(Index(blockIdx.x) * blockDim.x + threadIdx.x, stage.count * parts - 1);
    number = me / parts, start = me % parts * RUN;
    size = min(stage.length - start, Index(RUN));
  }
  __device__ Tie tie(const System& system, int r) const {
    if (stage.ties) return stage.ties[number * stage.length + start + r];
    return tie_of_row(system, start + r, stage.findings[number]);
  }
};

// The last stage has one run, and in place of its tie it stores the unknowns at its ends.
extern "C" __global__ void __launch_bounds__(THREADS)
    condense(const __grid_constant__ Systems systems, const __grid_constant__ Stage stage, Tie* out,
             Unknowns* starts) {
  const Run run(stage);
  const System system(systems, stage.chosen[run.number]);
  Tie tie = run.tie(system, 0), next = run.tie(system, min(1, run.size - 1));
  Real drive = magnitude(tie.at[0][Tie::VALUE]);
#pragma unroll 1
  for (int r = 1; r < run.size; ++r) {
    const Tie right = next;
    next = run.tie(system, min(r + 1, run.size - 1));
    drive = fmax(drive, magnitude(right.at[0][Tie::VALUE]));
    merge(tie, right);
  }
  if (!stage.ties) raise_drive(&stage.findings[run.number].drive, level_of(drive));
  if (run.parts > 1) {
    out[run.me] = tie;
    return;
  }
  TieOf<0> closed;
  UNROLLED(i, SIDE) {
    UNROLLED(j, SIDE) closed.at[i][j] = tie.at[i][j] + tie.at[i][SIDE + j];
    closed.at[i][SIDE] = tie.at[i][Tie::VALUE];
  }
  bool sound = true;
  starts[run.me] = between(merge(closed, Tie{}), {}, stage.floor, sound);
  if (!sound) stage.findings[run.number].doubtful = 1;
}

// From the unknowns at the start of each run, this finds the rest. Merging again costs less than
// storing the links would.
extern "C" __global__ void __launch_bounds__(THREADS)
    expand(const __grid_constant__ Systems systems, const __grid_constant__ Stage stage,
           const Unknowns* starts) {
  // Only small links fit the registers, where their loops must be unrolled.
  constexpr int UNROLLING = sizeof(Link<0>) <= 80 ? RUN : 1;
  const Run run(stage);
  const System system(systems, stage.chosen[run.number]);
  const Unknowns first = starts[run.me];
  const Tie whole = run.tie(system, 0);
  TieOf<0> tie;
  UNROLLED(i, SIDE) {
    Scalar value = whole.at[i][Tie::VALUE];
    UNROLLED(j, SIDE) {
      tie.at[i][j] = whole.at[i][j];
      value = multiply_add(-whole.at[i][SIDE + j], first.at[j], value);
    }
    tie.at[i][SIDE] = value;
  }
  Link<0> links[RUN];
#pragma unroll UNROLLING
  for (int r = 1; r < RUN; ++r) links[r] = merge(tie, run.tie(system, min(r, run.size - 1)));

  bool sound = true;
  Real size = 0;
  Unknowns x = starts[run.number * run.parts + (run.me + 1) % run.parts];
#pragma unroll UNROLLING
  for (int r = RUN - 1; r >= 0; --r) {
    if (r >= run.size) continue;
    x = r ? between(links[r], x, stage.floor, sound) : first;
    size = fmax(size, magnitude(x.at[REACH]));
    if (stage.ties)
      stage.unknowns[run.number * stage.length + run.start + r] = x;
    else
      system.at(SOLUTION, run.start + r) = x.at[REACH];
  }
  Findings& findings = stage.findings[run.number];
  if (!sound) findings.doubtful = 1;
  if (has_grown(size, findings.drive)) findings.grown = 1;
}
