// Many long systems that lie side by side in memory, a thread for each, by Thomas's algorithm.
//
// The way down keeps only the eliminated row before each run of ROWS, in the place of that run's
// solution. The way up eliminates each run again from there. So the operands are read twice, in
// whole lines, and nothing else of their size is written.
#include "partition.cuh"

// x + right * (the unknown after) = value
struct Eliminated {
  Block right;
  Vector value;

  __device__ Vector solve(const Vector& after) const { return minus(value, right, after); }
};
constexpr int FIELDS = sizeof(Eliminated) / sizeof(Scalar);
static_assert(FIELDS <= Partition::SLOTS, "a run must have room for the row before it");

struct Sweep {
  const System system;
  const Index overhang;  // only the first run is short, and nothing is kept in it
  const Real floor;
  bool doubtful = false;

  __device__ Partition load(Index p) const {
    const Index start = p * Partition::SLOTS - overhang;
    Partition partition = {{system.all, 0, start, p ? 0 : int(overhang), nullptr}};
    partition.load(system);
    return partition;
  }
  __device__ Scalar& kept(Index p, int field) const {
    return system.at(SOLUTION, p * Partition::SLOTS - overhang + field);
  }
  __device__ Eliminated eliminate(const Row& row, const Eliminated& above) {
    const Divisor divisor(minus(row.d, row.a, above.right));
    doubtful |= divisor.is_doubtful(row.d, floor);
    return {divisor.divide(row.c), divisor.divide(minus(row.b, row.a, above.value))};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    solve(const __grid_constant__ Systems systems, const __grid_constant__ Tiling tiling) {
  const Index flat = tiling.system();
  if (flat >= systems.count) return;
  Sweep sweep = {
      {systems, flat}, tiling.parts * Partition::SLOTS - systems.n, Real(tiling.pivot_floor)};

  Eliminated above = {Block::diagonal(0), Vector::diagonal(0)};
  Scalar* const fields = reinterpret_cast<Scalar*>(&above);
#pragma unroll 1
  for (Index p = 0; p + 1 < tiling.parts; ++p) {
    const Partition partition = sweep.load(p);
    UNROLLED(r, ROWS) above = sweep.eliminate(partition.row[r], above);
    UNROLLED(k, FIELDS) sweep.kept(p + 1, k) = fields[k];
  }

  Vector after = Vector::diagonal(0);
  Real size = 0;
  Level drive = 0;
  bool solved = true;
#pragma unroll 1
  for (Index p = tiling.parts - 1; p >= 0; --p) {
    UNROLLED(k, FIELDS) fields[k] = p ? sweep.kept(p, k) : Scalar(0);
    const Partition partition = sweep.load(p);
    Eliminated rows[ROWS];
    UNROLLED(r, ROWS) rows[r] = sweep.eliminate(partition.row[r], r ? rows[r - 1] : above);
    Partition::Unknowns x;
#pragma unroll
    for (int r = ROWS - 1; r >= 0; --r) x[r] = rows[r].solve(r + 1 < ROWS ? x[r + 1] : after);
    const Vector before[] = {above.solve(x[0])};
    size = fmax(size, fmax(largest_of(x), largest_of(before)));
    solved &= partition.is_solved(before[0], x, after, size);
    drive = max(drive, partition.drive());
    partition.store(sweep.system, x, true);
    after = x[0];
  }
  if (!solved || sweep.doubtful) tiling.reject(flat, systems.count);
  if (solved && has_grown(size, drive)) tiling.note_growth(flat, systems.count);
}
