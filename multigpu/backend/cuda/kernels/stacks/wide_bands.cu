// Band systems of any width, with a block for each: the careful path, which also decides what is
// singular. It is the twin of cpu/general_bands.py.
#include "stacks/stack.cuh"
#include "stacks/blocks.cuh"
#include "stacks/bands.cuh"

// This solves the systems that are `chosen`, and writes each one's first singular pivot, or -1, to
// `vanished`. Each has n rows of 2 lower + upper + 1 entries in `work`, n `sizes`, and k `drives`.
extern "C" __global__ void __launch_bounds__(1024)
    solve(const Batch batch, const __grid_constant__ Bands bands, const Operand b, Index k,
          double tolerance, const Index* chosen, Scalar* work, Real* sizes, Level* drives,
          Scalar* x, Index* vanished) {
  const Index matrix = chosen[blockIdx.x], n = bands.n, lower = bands.lower,
              reach = lower + bands.upper;
  const int me = threadIdx.x, threads = blockDim.x, lane = me % 32;
  const Band band(bands, matrix);
  const Scalar* sides = b.base + b.offset(matrix);
  work += blockIdx.x * n * (lower + reach + 1), sizes += blockIdx.x * n, x += matrix * n * k;
  drives += blockIdx.x * k;
  const auto a = [&](Index i, Index j) -> Scalar& { return work[i * (lower + reach) + lower + j]; };

  bool finite = true;
  for (Index i = me / 32; i < n; i += threads / 32) {
    Real largest = 0;
    for (Index j = i - lower + lane; j <= i + reach; j += 32) {
      finite &= is_finite(a(i, j) = band(i, j));
      largest = max(largest, modulus(a(i, j)));
    }
    const Real scale = scale_of_row(across_warp(largest, Maximum()));
    for (Index j = i - lower + lane; j <= i + reach; j += 32) a(i, j) = a(i, j) * scale;
    for (Index c = lane; c < k; c += 32) {
      finite &= is_finite(sides[i * b.row + c * b.column]);
      x[i * k + c] = sides[i * b.row + c * b.column] * scale;
    }
  }
  finite = !__syncthreads_or(!finite);
  for (Index j = me; j < n; j += threads) {
    Real size = 0;
    for (Index i = max(j - bands.upper, Index(0)); i < min(j + lower + 1, n); ++i)
      size = max(size, modulus(a(i, j)));
    sizes[j] = size;
  }
  for (Index c = me / 32; c < k; c += threads / 32) {
    Real size = 0;
    for (Index i = lane; i < n; i += 32) size = max(size, magnitude(x[i * k + c]));
    drives[c] = highest<0, 5>(level_of(size));
  }
  __syncthreads();

  Index singular = -1, doubted = -1;
  Real doubt = tolerance;  // This is the least of the last pivots, relative to its column.
  for (Index j = 0; j < n && finite; ++j) {
    // Each warp finds the same pivot for itself.
    const int below = min(lower, n - 1 - j), right = min(reach, n - 1 - j);
    Real best = -1;
    int offset = 0, entries = 0;
    for (int r = lane; r <= below; r += 32) {
      const Real size = magnitude(a(j + r, j));
      entries += size != 0;
      if (size > best) best = size, offset = r;
    }
    offset = -across_warp(best == across_warp(best, Maximum()) ? -double(offset) : -double(below),
                          Maximum());
    const Scalar pivot = a(j + offset, j);
    const bool last = across_warp(entries, Sum()) <= 1;  // No later equation depends on this one.
    if (const Real size = modulus(pivot); size <= (last ? 16 : 1) * EPSILON * sizes[j]) {
      singular = j;
      break;
    } else if (last && size < doubt * sizes[j]) {
      doubt = size / sizes[j], doubted = j;
    }

    // The columns of x follow those of the band.
    const auto entry = [&](Index i, Index c) -> Scalar& {
      return c <= right ? a(i, j + c) : x[i * k + c - right - 1];
    };
    __syncthreads();
    for (Index c = me; c <= right + k && offset; c += threads) {
      const Scalar moved = entry(j, c);
      entry(j, c) = entry(j + offset, c), entry(j + offset, c) = moved;
    }
    __syncthreads();
    const Scalar inverse = reciprocal(pivot);
    for (int r = 1 + me / 32; r <= below; r += threads / 32) {
      const Scalar multiplier = -(a(j + r, j) * inverse);
      if (magnitude(multiplier) == 0) continue;
      for (Index c = 1 + lane; c <= right + k; c += 32)
        entry(j + r, c) = multiply_add(multiplier, entry(j, c), entry(j + r, c));
    }
    __syncthreads();
  }

  // An unknown is divided by its pivot wherever it is used, and in place only at the end.
  const bool solvable = finite && singular < 0;
  for (Index j = n - 1; j > 0 && solvable; --j) {
    const Scalar inverse = reciprocal(a(j, j));
    for (Index e = me; e < min(reach, j) * k; e += threads) {
      const Index i = j - 1 - e / k, c = e % k;
      x[i * k + c] = multiply_add(-a(i, j), x[j * k + c] * inverse, x[i * k + c]);
    }
    __syncthreads();
  }
  Real peak = 0, spread = 0;
  bool overflows = false;
  for (Index i = me; i < n && solvable; i += threads) {
    sizes[i] = 0;
    for (Index c = 0; c < k; ++c) {
      overflows |= !is_finite(x[i * k + c] = x[i * k + c] * reciprocal(a(i, i)));
      peak = max(peak, sizes[i] = max(sizes[i], modulus(x[i * k + c])));
      if (has_grown(magnitude(x[i * k + c]), drives[c])) batch.note_growth(matrix);
    }
  }

  // Rounding errors add up over the rows where a null vector lives, and x shows where that is.
  peak = across_block(peak, Maximum());
  for (Index i = me; i < n && solvable; i += threads) spread += squared_modulus(sizes[i] / peak);
  spread = across_block(spread, Sum()) / n;
  if (solvable && !(doubt > tolerance * spread)) singular = doubted;
  vanished[blockIdx.x] = singular;
  if (__syncthreads_or(overflows) || !finite || singular >= 0)
    for (Index e = me; e < n * k; e += threads) x[e] = Scalar(not_a_number());
}
