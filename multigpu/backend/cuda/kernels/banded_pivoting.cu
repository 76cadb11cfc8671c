// The careful path: Gaussian elimination with scaled partial pivoting, a thread for each system.
// The twin of cpu/banded.py. U and the right-hand side go through `scratch`, interleaved by
// thread so that the traffic is coalesced.
//
// A periodic system is taken in the order 0, n-1, 1, n-2, ..., which doubles its band and
// leaves no corners.
#include "systems.cuh"

constexpr int HALF = PERIODIC ? 2 * REACH : REACH, WIDTH = 2 * HALF + 1;

struct BandRow {
  Scalar at[WIDTH], b;

  __device__ void shift_left() {
    UNROLLED(j, WIDTH) at[j] = j + 1 < WIDTH ? at[j + 1] : Scalar(0);
  }
};

__device__ inline Index row_at(Index place, Index n) {
  return !PERIODIC ? place : place % 2 ? n - 1 - place / 2 : place / 2;
}
__device__ inline Index place_of(Index row, Index n) {
  return 2 * row < n ? 2 * row : 2 * (n - 1 - row) + 1;
}

// The row at `place`, from column place - HALF on, scaled by a power of two to a size near 1.
__device__ inline BandRow fetch(const System& system, Index place, bool& finite) {
  const Index n = system.all.n;
  BandRow out;
  UNROLLED(j, WIDTH) out.at[j] = Scalar(0);
  out.b = Scalar(0);
  if (place >= n) return out;

  const Index i = row_at(place, n);
  UNROLLED(k, DIAGONALS) {
    Index column = i + k - REACH;
    if (column < 0 || column >= n) {
      if (!PERIODIC) continue;
      column = (column + REACH * n) % n;
    }
    const Scalar entry = system.at(k, i);
    finite &= is_finite(entry);
    const int where = PERIODIC ? HALF + place_of(column, n) - place : k;
    UNROLLED(j, WIDTH)
      if (j == where) out.at[j] = out.at[j] + entry;
  }
  out.b = system.at(RIGHT_SIDE, i);
  finite &= is_finite(out.b);
  Real largest = SMALLEST_NORMAL;
  UNROLLED(j, WIDTH) largest = fmax(largest, modulus(out.at[j]));
  const Real scale = scale_of_row(largest);
  UNROLLED(j, WIDTH) out.at[j] = out.at[j] * scale;
  out.b = out.b * scale;
  return out;
}

// Solves systems chosen[0..count), and writes to `vanished` each one's first singular pivot, or
// else -2 if its solution has grown, or else -1.
extern "C" __global__ void solve(const __grid_constant__ Systems systems,
                                 const Index* __restrict__ chosen, Index count, double tolerance,
                                 Scalar* __restrict__ scratch, Index* __restrict__ vanished) {
  const Index me = Index(blockIdx.x) * blockDim.x + threadIdx.x, n = systems.n;
  if (me >= count) return;
  const System system(systems, chosen[me]);
  const auto saved = [&](Index i, int j) -> Scalar& {
    return scratch[(i * (WIDTH + 1) + j) * count + me];
  };

  // The rows that reach column i, and the original size of the columns from i on.
  BandRow window[HALF + 1] = {};
  Real column_size[WIDTH] = {};
  bool finite = true;
  Level drive = 0;
  Index singular = -1, doubted = -1;
  Real doubt = tolerance;  // the least of the last pivots, relative to its column
  BandRow ahead = fetch(system, 0, finite);
  for (Index i = -HALF; i < n; ++i) {
    window[HALF] = ahead;
    drive = max(drive, level_of(ahead.b));
    ahead = fetch(system, i + HALF + 1, finite);
    UNROLLED(j, WIDTH)
      column_size[j] =
          fmax(j + 1 < WIDTH ? column_size[j + 1] : Real(0), modulus(window[HALF].at[j]));

    if (i >= 0) {
#pragma unroll
      for (int r = 1; r <= HALF; ++r)
        if (magnitude(window[r].at[0]) > magnitude(window[0].at[0])) {
          const BandRow larger = window[r];
          window[r] = window[0];
          window[0] = larger;
        }
      bool last = true;  // of a block of equations that no later one depends on
      UNROLLED(r, HALF) last &= magnitude(window[r + 1].at[0]) == 0;
      const Real size = modulus(window[0].at[0]);
      if (singular < 0 && size <= (last ? 16 : 1) * EPSILON * column_size[0])
        singular = row_at(i, n);
      if (last && size < doubt * column_size[0])
        doubt = size / column_size[0], doubted = row_at(i, n);
      const Scalar inverse = saved(i, 0) = reciprocal(window[0].at[0]);
#pragma unroll
      for (int j = 1; j < WIDTH; ++j) saved(i, j) = window[0].at[j];
      saved(i, WIDTH) = window[0].b;
#pragma unroll
      for (int r = 1; r <= HALF; ++r) {
        const Scalar factor = -(window[r].at[0] * inverse);
#pragma unroll
        for (int j = 1; j < WIDTH; ++j)
          window[r].at[j] = multiply_add(factor, window[0].at[j], window[r].at[j]);
        window[r].b = multiply_add(factor, window[0].b, window[r].b);
      }
    }
    UNROLLED(r, HALF) {
      window[r] = window[r + 1];
      window[r].shift_left();
    }
  }

  double squares = 0, peak = 0;
  Real largest = 0;
  BandRow later = {};  // at[j] is the unknown j places on
#pragma unroll 4
  for (Index i = n - 1; i >= 0; --i) {
    Scalar sum = saved(i, WIDTH);
#pragma unroll
    for (int j = WIDTH - 1; j > 0; --j) {
      later.at[j] = later.at[j - 1];
      sum = multiply_add(-saved(i, j), later.at[j], sum);
    }
    later.at[0] = sum * saved(i, 0);
    system.at(SOLUTION, row_at(i, n)) = later.at[0];
    const double size = modulus(later.at[0]);
    squares += size * size;
    peak = fmax(peak, size * size), largest = fmax(largest, Real(size));
  }

  // Rounding errors add up over the rows where a null vector lives, and x shows where that is.
  if (singular < 0 && !(doubt > tolerance * (squares / peak / n))) singular = doubted;
  vanished[me] = !finite ? -1 : singular < 0 && has_grown(largest, drive) ? -2 : singular;
  // NaN and infinity spread along the substitution, so its last unknown shows an overflow.
  if (!finite || singular >= 0 || !is_finite(later.at[0]))
    for (Index i = 0; i < n; ++i) system.at(SOLUTION, i) = Scalar(not_a_number());
}
