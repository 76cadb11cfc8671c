// Band systems too long for a block. `reduce` writes their interface equations, a system ROWS
// times shorter; once that is solved, `expand` substitutes back and checks the residuals.
// The coefficients are read twice rather than stored in eliminated form.
#include "partition.cuh"

// The shorter system: its diagonals, right-hand side and solution, in one array.
struct Interfaces {
  static constexpr int REACHES = 2 * SIDE - 1, RIGHT_SIDE = 2 * REACHES + 1;
  Scalar* base;
  Level* drives;  // of the long systems
  Index operand_stride, system_stride, step;

  __device__ Scalar& at(int operand, Index flat, Index p, int i) const {
    return base[operand * operand_stride + flat * system_stride + (p * SIDE + i) * step];
  }
  __device__ Vector unknown(Index flat, Index p) const {
    Vector x;
    UNROLLED(i, SIDE) x.at[i][0] = at(RIGHT_SIDE + 1, flat, p, i);
    return x;
  }
};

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
           const Interfaces interfaces) {
  __shared__ Link firsts[THREADS];
  const Place place(systems, tiling);
  Partition partition = {Partition::place(systems, tiling, place.flat, place.p, nullptr)};
  partition.load(System(systems, place.flat));
  raise_drive(interfaces.drives + place.flat, partition.drive());
  firsts[threadIdx.x] = partition.eliminate(tiling.pivot_floor);
  __syncthreads();
  if (!place.owner) return;

  Row row = partition.interface(firsts[place.next]);
  UNROLLED(i, SIDE) {
    interfaces.at(Interfaces::RIGHT_SIDE, place.flat, place.p, i) = row.b.at[i][0];
    UNROLLED(k, Interfaces::RIGHT_SIDE) {
      const int column = SIDE + i + k - Interfaces::REACHES;  // from the first of block a
      const bool held = 0 <= column && column < 3 * SIDE;
      interfaces.at(k, place.flat, place.p, i) =
          held ? row.block(column / SIDE - 1).at[i][held ? column % SIDE : 0] : Scalar(0);
    }
  }
  if (partition.doubtful) tiling.reject(place.flat, systems.count);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    expand(const __grid_constant__ Systems systems, const __grid_constant__ Tiling tiling,
           const Interfaces interfaces) {
  __shared__ Vector firsts[THREADS];
  const Place place(systems, tiling);
  const auto is_rejected = [&] {
    return static_cast<volatile unsigned char*>(tiling.rejected)[place.flat];
  };
  if (__syncthreads_and(is_rejected())) return;
  const System system(systems, place.flat);
  Partition partition = {Partition::place(systems, tiling, place.flat, place.p, nullptr)};
  const Vector before = interfaces.unknown(place.flat, (place.p > 0 ? place.p : tiling.parts) - 1);
  const Vector last = interfaces.unknown(place.flat, place.p);
  partition.load(system);
  partition.eliminate(tiling.pivot_floor);
  Partition::Unknowns x;
  firsts[threadIdx.x] = partition.back_substitute(before, last, x);
  __syncthreads();
  if (!place.owner) return;
  partition.store(system, x, true);

  // Most partitions pass against their own part of the solution; the rest look further afield.
  constexpr Index FURTHEST = 256;
  const Vector after = firsts[place.next], neighbours[] = {before, after};
  Real size = fmax(largest_of(x), largest_of(neighbours));
  if (is_finite(size) && has_grown(size, interfaces.drives[place.flat]))
    tiling.note_growth(place.flat, systems.count);
  if (partition.is_solved(before, x, after, size) || is_rejected()) return;
#pragma unroll 1
  for (Index p = max(place.p - FURTHEST, Index(0)); p < min(place.p + FURTHEST, tiling.parts);
       ++p) {
    const Vector further[] = {interfaces.unknown(place.flat, p)};
    size = fmax(size, largest_of(further));
    if (p % 32 == 0 && is_rejected()) return;
  }
  if (!partition.is_solved(before, x, after, size)) tiling.reject(place.flat, systems.count);
}
