// Many right-hand sides for one tridiagonal matrix: one read and one write per unknown.
//
// `factor` runs Thomas's elimination once, and judges its stability once. Each solve is then two
// first-order recurrences, which the threads along a system share by a scan.
#include "systems.cuh"
#include "runs.cuh"

constexpr unsigned char UNSUITABLE = 2;  // in the last of the flags: take the general path

// y[i] = inverse[i] b[i] + forward[i] y[i-1], then x[i] = y[i] + backward[i] x[i+1]
enum Coefficient { INVERSE, FORWARD, BACKWARD };

// Neighbouring partitions are neighbours in memory. Rows past the end are zero.
__device__ inline int place_of(Coefficient which, int slot, int p, int parts) {
  return (which * ROWS + slot) * parts + p;
}

// One warp. Its lanes read 32 rows at once, and then all follow the recurrence through them.
extern "C" __global__ void factor(const __grid_constant__ Systems systems,
                                  const __grid_constant__ Tiling tiling, Scalar* coefficients) {
  constexpr Real MOST_GROWTH = 4;
  const System system(systems, 0);
  const int n = systems.n, parts = tiling.parts;
  Scalar backward = Scalar(0);
  Real growth_down = 1, growth_up = 1;
  bool suitable = true;
  for (int top = 0; top < parts * ROWS; top += 32) {
    const int i = top + threadIdx.x;
    const Scalar own_a = 0 < i && i < n ? system.at(0, i) : Scalar(0);
    const Scalar own_d = i < n ? system.at(1, i) : Scalar(1);
    const Scalar own_c = i < n - 1 ? system.at(2, i) : Scalar(0);
    Scalar mine[3];
#pragma unroll 4
    for (int lane = 0; lane < 32; ++lane) {
      const Scalar a = from_lane(own_a, lane), d = from_lane(own_d, lane);
      const Scalar pivot = multiply_add(a, backward, d), inverse = reciprocal(pivot);
      const Scalar forward = -a * inverse;
      backward = -from_lane(own_c, lane) * inverse;
      // No run of multipliers may amplify an error much, in either sweep.
      growth_down *= modulus(forward);
      growth_up *= modulus(backward);
      suitable &= growth_down <= MOST_GROWTH && growth_up <= MOST_GROWTH && is_finite(inverse) &&
                  magnitude(pivot) > Real(tiling.pivot_floor) * magnitude(d) &&
                  magnitude(inverse) >= SMALLEST_NORMAL;
      growth_down = fmax(growth_down, Real(1));
      growth_up = fmax(growth_up, Real(1));
      if (lane == threadIdx.x)
        mine[INVERSE] = inverse, mine[FORWARD] = forward, mine[BACKWARD] = backward;
    }
    if (i < parts * ROWS)
      UNROLLED(k, 3) coefficients[place_of(Coefficient(k), i % ROWS, i / ROWS, parts)] = mine[k];
  }
  if (!suitable && threadIdx.x == 0) tiling.rejected[systems.count] = UNSUITABLE;
}

// carry out = value + factor * carry in
struct Affine {
  Scalar factor, value;
};

// The carry into this thread's partition, from those behind it in the `direction` of the sweep.
__device__ inline Scalar scan(Affine mine, int direction, const Tiling& tiling, Affine* shared) {
  const int parts = tiling.parts, me = threadIdx.x, step = direction * (1 << tiling.across_bits);
  const int behind = direction > 0 ? tiling.along() : parts - 1 - tiling.along();
  const bool one_warp = tiling.along_bits + tiling.across_bits <= 5;
  int half = 0;
  for (int distance = 1;; distance *= 2, half ^= THREADS) {
    shared[half + me] = mine;
    one_warp ? __syncwarp() : __syncthreads();
    if (distance >= parts) break;
    if (distance > behind) continue;
    const Affine earlier = shared[half + me - distance * step];
    mine = {mine.factor * earlier.factor, multiply_add(mine.factor, earlier.value, mine.value)};
  }
  const Scalar carry = behind ? shared[half + me - step].value : Scalar(0);
  one_warp ? __syncwarp() : __syncthreads();
  return carry;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    solve(const __grid_constant__ Systems systems, const __grid_constant__ Tiling tiling,
          const Scalar* __restrict__ coefficients) {
  __shared__ Scalar stages[THREADS / 32 * Run<ROWS>::STAGE + 1];
  __shared__ Affine scanned[2 * THREADS];
  const int p = tiling.along(), parts = tiling.parts;
  const auto coefficient = [&](Coefficient which, int k) {
    return coefficients[place_of(which, k, p, parts)];
  };

  const bool owner = tiling.system() < systems.count;
  const Index flat = min(tiling.system(), systems.count - 1);
  const System system(systems, flat);
  const Run<ROWS> run(systems, flat, min(Index(p * ROWS), systems.n), 0, stages);
  const auto all = [](int) { return true; };
  Scalar x[ROWS], multiplier[ROWS];
  run.fetch(system, RIGHT_SIDE, x, all);
  run.deal(x, all);

  UNROLLED(k, ROWS) x[k] = x[k] * coefficient(INVERSE, k);
  UNROLLED(sweep, 2) {
    const auto slot = [=](int k) { return sweep ? ROWS - 1 - k : k; };
    Affine whole = {Scalar(1), Scalar(0)};
    UNROLLED(k, ROWS) {
      const Scalar m = multiplier[k] = coefficient(sweep ? BACKWARD : FORWARD, slot(k));
      whole = {m * whole.factor, multiply_add(m, whole.value, x[slot(k)])};
    }
    Scalar carry = scan(whole, sweep ? -1 : 1, tiling, scanned);
    UNROLLED(k, ROWS) carry = x[slot(k)] = multiply_add(multiplier[k], carry, x[slot(k)]);
  }
  run.store(system, x, owner);

  // NaN and infinity spread along the backward sweep, so slot 0 shows them.
  if (owner && !is_finite(x[0]) && tiling.rejected[systems.count] != UNSUITABLE)
    tiling.reject(flat, systems.count);
}
