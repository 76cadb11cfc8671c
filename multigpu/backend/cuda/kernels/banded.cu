// Band systems that fit a block, in one pass: each operand is read once, and x written once.
//
// Threads eliminate their partitions, the block solves the interface equations by cyclic
// reduction, and threads substitute back and check their residuals. All of that is Gaussian
// elimination in nested-dissection order, so it is stable for dominant and for definite matrices.
// Any system whose check fails is flagged, to be solved again with pivoting.
#include "partition.cuh"
#include "ring.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    solve(const __grid_constant__ Systems systems, const __grid_constant__ Tiling given) {
  // As constants, these unroll the levels of the reduction and remove most index arithmetic.
  Tiling tiling = given;
  tiling.along_bits = ALONG_BITS, tiling.across_bits = ACROSS_BITS, tiling.parts = 1 << ALONG_BITS;
  // The warps' stages and the ring take turns in the same memory.
  constexpr int STAGES = THREADS / 32 * Run<Partition::SLOTS>::STAGE;
  constexpr int RING = Ring::FIELDS * Ring::SLOTS;
  __shared__ Scalar memory[STAGES > RING ? STAGES : RING];
  __shared__ Vector firsts[THREADS];
  __shared__ Real sizes[THREADS];
  constexpr int BITS = ALONG_BITS + ACROSS_BITS;
  __shared__ Level drives[BITS > 5 ? THREADS / 32 << ACROSS_BITS : 1];
  const Ring ring = {memory};
  __builtin_assume(threadIdx.x < THREADS && blockDim.x == THREADS);
  const int me = threadIdx.x, previous = ring.round(0, me, -1), next = ring.round(0, me, 1);

  // Spare threads repeat the last system, so that they reach every barrier.
  const bool owner = tiling.system() < systems.count;
  const Index flat = min(tiling.system(), systems.count - 1);
  const System system(systems, flat);
  Partition partition = {Partition::place(systems, tiling, flat, tiling.along(), memory)};
  partition.load(system);
  Level drive = highest<ACROSS_BITS, (BITS < 5 ? BITS : 5)>(partition.drive());
  if (BITS > 5) drives[(me / 32 << ACROSS_BITS) + tiling.across()] = drive;
  const Link first = partition.eliminate(tiling.pivot_floor);
  if (ACCESS == STAGED) __syncthreads();
  ring.put(THREADS + me, first);
  __syncthreads();
  ring.put(me, partition.interface(ring.get<Link>(THREADS + next)));
  ring.solve();

  Partition::Unknowns x;
  const Vector before = ring.get<Vector>(previous);
  firsts[me] = partition.back_substitute(before, ring.get<Vector>(me), x);
  Real size = sizes[me] = largest_of(x);
  const Block& original = partition.row[Partition::LAST].d;
  const bool doubtful = Divisor(ring.pivot()).is_doubtful(original, tiling.pivot_floor);
  __syncthreads();
  partition.store(system, x, owner);

  // Most partitions pass against their own part of the solution; the rest look at all of it.
  size = fmax(size, fmax(sizes[previous], sizes[next]));
  bool solved = partition.is_solved(before, x, firsts[next], size);
  if (!solved) {
#pragma unroll 1
    for (int distance = 2; distance < tiling.parts; ++distance)
      size = fmax(size, sizes[ring.round(0, me, distance)]);
    solved = partition.is_solved(before, x, firsts[next], size);
  }
  if (owner && (!solved || doubtful || partition.doubtful)) tiling.reject(flat, systems.count);

  // Likewise, most pass against the part of b that their own warp holds.
  if (!solved || !has_grown(size, drive)) return;
  UNROLLED(warp, 1 << BITS >> 5)
    if (BITS > 5) drive = max(drive, drives[((me / 32 ^ warp) << ACROSS_BITS) + tiling.across()]);
  if (owner && has_grown(size, drive)) tiling.note_growth(flat, systems.count);
}
