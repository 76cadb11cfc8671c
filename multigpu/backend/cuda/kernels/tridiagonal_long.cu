// Tridiagonal systems too long for a block. `reduce` writes their interface equations, a system
// ROWS times shorter; once that is solved, `expand` substitutes back and checks the residuals.
// The coefficients are read twice rather than stored in eliminated form.
#include "partition.cuh"

// A block's last thread along a system is a halo: it repeats the next block's first partition.
struct Place {
  Index flat, p;
  bool owner;
  int next;

  __device__ Place(const Systems& systems, const Tiling& tiling) {
    const unsigned owners = (1 << tiling.along_bits) - 1;
    const unsigned blocks = (unsigned(tiling.parts) + owners - 1) / owners;
    flat = (Index(blockIdx.x / blocks) << tiling.across_bits) + tiling.across();
    p = Index(blockIdx.x % blocks) * owners + tiling.along();
    owner = tiling.along() < owners && p < tiling.parts && flat < systems.count;
    next = threadIdx.x + (1 << tiling.across_bits);
    flat = min(flat, systems.count - 1);
    if (p >= tiling.parts) p = 0;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce(const __grid_constant__ Systems systems, const __grid_constant__ Tiling tiling,
           const __grid_constant__ Systems reduced) {
  __shared__ Link first_links[THREADS];
  const Place place(systems, tiling);
  Partition partition(place.p, tiling.quotient, tiling.remainder);
  partition.load(System(systems, place.flat));
  Pivots pivots = {Real(tiling.pivot_floor)};
  first_links[threadIdx.x] = partition.eliminate(pivots);
  __syncthreads();
  if (!place.owner) return;

  const Row row = partition.interface(first_links[place.next]);
  const Index at = place.flat * reduced.d.stride[0] + place.p * reduced.d.step;
  reduced.dl.base[at] = row.a;
  reduced.d.base[at] = row.d;
  reduced.du.base[at] = row.c;
  reduced.b.base[at] = row.b;
  if (pivots.doubtful) tiling.reject(place.flat, systems.count);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    expand(const __grid_constant__ Systems systems, const __grid_constant__ Tiling tiling,
           const __grid_constant__ Systems reduced) {
  __shared__ Scalar firsts[THREADS];
  const Place place(systems, tiling);
  const System system(systems, place.flat), interfaces(reduced, place.flat);
  Partition partition(place.p, tiling.quotient, tiling.remainder);
  partition.load(system);
  const Scalar before = interfaces.unknown(place.p > 0 ? place.p - 1 : tiling.parts - 1);
  const Scalar last = interfaces.unknown(place.p);
  Pivots pivots = {Real(tiling.pivot_floor)};
  partition.eliminate(pivots);
  Scalar x[ROWS];
  firsts[threadIdx.x] = partition.back_substitute(before, last, x);
  __syncthreads();
  if (!place.owner) return;
  partition.store(system, x);

  // Most partitions pass against their own part of the solution; the rest look further afield.
  constexpr Index REACH = 256;
  const Scalar after = firsts[place.next];
  Real size = fmax(largest_of(x), fmax(magnitude(before), magnitude(after)));
  if (partition.is_solved(before, x, after, size)) return;
#pragma unroll 1
  for (Index p = max(place.p - REACH, Index(0)); p < min(place.p + REACH, tiling.parts); ++p)
    size = fmax(size, magnitude(interfaces.unknown(p)));
  if (!partition.is_solved(before, x, after, size)) tiling.reject(place.flat, systems.count);
}
