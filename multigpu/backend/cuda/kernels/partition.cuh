// One thread's share of a tridiagonal system: up to ROWS neighbouring rows, eliminated without
// pivoting down to one equation between the last unknowns of neighbouring partitions.
//
// Partitions always form a ring. In a system that is not periodic, the links that close it are zero.
#include "systems.cuh"

// A solution is accepted if each row's residual is below this, relative to the row and the solution.
constexpr Real RESIDUAL_LIMIT = 8 * EPSILON;
// Or below this, where a solution decays until it underflows.
constexpr Real UNDERFLOW_LIMIT = 16 * SMALLEST_NORMAL;

// x + left * (the unknown before) + right * (the unknown after) = value
struct Link {
  Scalar left, right, value;

  __device__ Scalar solve(Scalar before, Scalar after) const {
    return multiply_add(-left, before, multiply_add(-right, after, value));
  }
};

// Divides by pivots, and remembers whether one of them was mostly rounding error.
struct Pivots {
  Real floor;
  bool doubtful = false;

  __device__ Link normalize(const Row& row, Real original_diagonal) {
    doubtful |= !(magnitude(row.d) > floor * original_diagonal);
    const Scalar inverse = reciprocal(row.d);
    return {row.a * inverse, row.c * inverse, row.b * inverse};
  }
};

// Removes both neighbours from a row, each given in terms of its own outer neighbour and the row's.
__device__ inline Row substitute(const Row& row, const Link& before, const Link& after) {
  return {-(row.a * before.left),
          multiply_add(-row.a, before.right, multiply_add(-row.c, after.left, row.d)),
          -(row.c * after.right),
          multiply_add(-row.a, before.value, multiply_add(-row.c, after.value, row.b))};
}

struct Partition {
  static constexpr int LAST = ROWS - 1;
  Index start;  // the row in slot 0, were there one
  int unused;   // leading slots that only pass on the unknown before the partition
  Row row[ROWS];
  Link link[LAST];

  // Partition p of `parts`, which differ in length by a row at most.
  __device__ Partition(Index p, Index quotient, Index remainder) {
    unused = ROWS - quotient - (p < remainder);
    start = p * quotient + min(p, remainder) - unused;
  }

  __device__ void load(const System& system) {
    if (system.all.packets) return load_packets(system);
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      row[i] = i >= unused ? system.row(start + i) : Row{Scalar(-1), Scalar(1), Scalar(0), Scalar(0)};
  }

  // The same in wide loads, for full partitions of aligned, contiguous diagonals.
  __device__ void load_packets(const System& system) {
    using Rows = Packet<Scalar, ROWS>;
    const auto get = [&](const Scalar* from) { return *reinterpret_cast<const Rows*>(from + start); };
    const Rows a = get(system.dl), d = get(system.d), c = get(system.du), b = get(system.b);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) row[i] = {a.at[i], d.at[i], c.at[i], b.at[i]};
    if (!system.all.periodic) {
      if (start == 0) row[0].a = Scalar(0);
      if (start + ROWS == system.all.n) row[LAST].c = Scalar(0);
    }
  }

  // Links each inner unknown to the one before the partition and to the next one. Returns the
  // first unknown in terms of the one before the partition and the partition's last.
  __device__ Link eliminate(Pivots& pivots) {
    Link above = {Scalar(-1), Scalar(0), Scalar(0)};
#pragma unroll
    for (int i = 0; i < LAST; ++i) {
      const Row& r = row[i];
      const Row reduced = {-(r.a * above.left), multiply_add(-r.a, above.right, r.d), r.c,
                           multiply_add(-r.a, above.value, r.b)};
      above = link[i] = pivots.normalize(reduced, magnitude(r.d));
    }
    Link first = {Scalar(0), Scalar(-1), Scalar(0)};
#pragma unroll
    for (int i = LAST - 1; i >= 0; --i)
      if (i >= unused)
        first = {multiply_add(-link[i].right, first.left, link[i].left),
                 -(link[i].right * first.right),
                 multiply_add(-link[i].right, first.value, link[i].value)};
    return first;
  }

  // The last row, as an equation between the last unknowns of this and the adjacent partitions.
  __device__ Row interface(const Link& first_of_next) const {
    return substitute(row[LAST], link[LAST - 1], first_of_next);
  }

  // Fills in x, and returns the partition's first unknown.
  __device__ Scalar back_substitute(Scalar before, Scalar last, Scalar (&x)[ROWS]) const {
    Scalar first = x[LAST] = last;
#pragma unroll
    for (int i = LAST - 1; i >= 0; --i) {
      x[i] = link[i].solve(before, x[i + 1]);
      if (i >= unused) first = x[i];
    }
    return first;
  }

  // Whether every residual is small beside a solution of this size. NaN and infinity are not.
  __device__ bool is_solved(Scalar before, const Scalar (&x)[ROWS], Scalar after, Real size) const {
    const Real allowed = fma(RESIDUAL_LIMIT, size, UNDERFLOW_LIMIT);
    bool solved = true;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const Scalar r = row[i].residual(i > 0 ? x[i - 1] : before, x[i], i < LAST ? x[i + 1] : after);
      solved &= magnitude(r) - fma(allowed, row[i].size(), UNDERFLOW_LIMIT) <= 0;
    }
    return solved;
  }

  __device__ void store(const System& system, const Scalar (&x)[ROWS]) const {
    Packet<Scalar, ROWS> packet;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      packet.at[i] = x[i];
      if (!system.all.packets && i >= unused) system.unknown(start + i) = x[i];
    }
    if (system.all.packets) *reinterpret_cast<Packet<Scalar, ROWS>*>(system.x + start) = packet;
  }
};

__device__ inline Real largest_of(const Scalar (&x)[ROWS]) {
  Real largest = 0;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) largest = fmax(largest, magnitude(x[i]));
  return largest;
}

// How a batch is dealt to threads. A block takes 2^across_bits systems side by side, so that
// systems which are neighbours in memory are read together, and 2^along_bits partitions of each.
struct Tiling {
  Index parts, quotient, remainder;  // n = parts * quotient + remainder
  Index along_bits, across_bits;
  double pivot_floor;
  unsigned char* rejected;  // a flag for each system, and a last one for any of them

  __device__ int along() const { return threadIdx.x >> across_bits & (1 << along_bits) - 1; }
  __device__ int across() const { return threadIdx.x & (1 << across_bits) - 1; }
  __device__ void reject(Index system, Index count) const { rejected[system] = rejected[count] = 1; }
};
