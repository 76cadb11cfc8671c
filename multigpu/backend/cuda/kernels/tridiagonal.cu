// Tridiagonal systems that fit a block, in one pass: four reads and one write per unknown.
//
// Threads eliminate their partitions, the block solves the interface equations by cyclic
// reduction, and threads substitute back and check their residuals. All of that is Gaussian
// elimination in nested-dissection order, so it is stable for dominant and for definite matrices.
// Any system whose check fails is flagged, to be solved again with pivoting.
#include "partition.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    solve(const __grid_constant__ Systems systems, const __grid_constant__ Tiling tiling) {
  __shared__ Link first_links[THREADS], ring_links[THREADS];
  __shared__ Scalar lasts[THREADS], firsts[THREADS];
  __shared__ Real sizes[THREADS];

  const int parts = tiling.parts, p = tiling.along(), across_bits = tiling.across_bits;
  const int team_bits = tiling.along_bits + across_bits, me = threadIdx.x;
  const Index team = (Index(blockIdx.x) * THREADS + me) >> team_bits;
  const Index flat = (team << across_bits) + tiling.across();
  const auto ring = [&](int distance) {
    return me + ((p + distance & parts - 1) - p << across_bits);
  };
  const auto barrier = [&] { team_bits <= 5 ? __syncwarp() : __syncthreads(); };

  // Spare threads repeat the last system, so that they reach every barrier.
  const System system(systems, min(flat, systems.count - 1));
  Partition partition(p, tiling.quotient, tiling.remainder);
  partition.load(system);
  Pivots pivots = {Real(tiling.pivot_floor)};
  first_links[me] = partition.eliminate(pivots);
  barrier();

  // A thread leaves the ring at the distance that is the lowest set bit of p + 1.
  Row row = partition.interface(first_links[ring(1)]);
  const Real diagonal = magnitude(partition.row[Partition::LAST].d);
  const int leaves_at = p + 1 & -(p + 1);
  for (int distance = 1; distance < parts; distance *= 2) {
    if (leaves_at == distance) ring_links[me] = pivots.normalize(row, diagonal);
    barrier();
    if (leaves_at > distance)
      row = substitute(row, ring_links[ring(-distance)], ring_links[ring(distance)]);
  }
  if (leaves_at == parts) {
    row.d = row.d + row.a + row.c;  // it is both of its own neighbours
    lasts[me] = pivots.normalize(row, diagonal).value;
  }
  barrier();
  for (int distance = parts / 2; distance > 0; distance /= 2) {
    if (leaves_at == distance)
      lasts[me] = ring_links[me].solve(lasts[ring(-distance)], lasts[ring(distance)]);
    barrier();
  }

  Scalar x[ROWS];
  const Scalar before = lasts[ring(-1)];
  firsts[me] = partition.back_substitute(before, lasts[me], x);
  Real size = sizes[me] = largest_of(x);
  if (flat < systems.count) partition.store(system, x);
  barrier();

  // Most partitions pass against their own part of the solution; the rest look at all of it.
  const Scalar after = firsts[ring(1)];
  size = fmax(size, fmax(sizes[ring(-1)], sizes[ring(1)]));
  bool solved = partition.is_solved(before, x, after, size);
  if (!solved) {
#pragma unroll 1
    for (int distance = 2; distance < parts; ++distance) size = fmax(size, sizes[ring(distance)]);
    solved = partition.is_solved(before, x, after, size);
  }
  if ((!solved || pivots.doubtful) && flat < systems.count) tiling.reject(flat, systems.count);
}
