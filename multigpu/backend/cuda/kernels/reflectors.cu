// The steps for each column of a blocked reduction: see `Reflectors` in protocol.py.
// The kernels on vectors have a few blocks. Each repeats the whole sum, and then writes its share.
#include "scalar.cuh"

// Every thread gets the result. A kernel may call this again at once.
template <class Combine>
__device__ Real across_block(Real x, Combine combine) {
  __shared__ Real of_warp[THREADS / 32];
  x = across_warp(x, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return across_warp(of_warp[threadIdx.x % 32], combine);
}
static_assert(THREADS == 32 * 32);

#define EACH_OF_BLOCK(i, length) \
  _Pragma("unroll 8") for (Index i = threadIdx.x; i < length; i += THREADS)
#define EACH_OF_GRID(i, length) \
  for (Index i = blockIdx.x * THREADS + threadIdx.x; i < length; i += gridDim.x * THREADS)

extern "C" __global__ void __launch_bounds__(THREADS)
    make_reflector(const Scalar* __restrict__ x, Index length, Scalar* reflector, Index top) {
  // Squares must neither overflow nor lose digits by underflow.
  Real largest = 0, squares = 0;
  EACH_OF_BLOCK(i, length) largest = fmax(largest, magnitude(x[i]));
  largest = across_block(largest, Maximum());
  const bool negligible = largest < 4 * SMALLEST_NORMAL;
  const Real scale = negligible ? 0 : 1 / largest;
  EACH_OF_BLOCK(i, length) squares += squared_modulus(x[i] * scale);
  squares = across_block(squares, Sum());

  const Scalar head = x[0] * scale;
  const Real beta = -copysign(negligible ? 1 : sqrt(squares), real_part(head));
  const Scalar factor = reciprocal(head - Scalar(beta));
  EACH_OF_GRID(i, length) reflector[top + i] = i ? x[i] * scale * factor : Scalar(1);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    reflector[0] = negligible ? Scalar(0) : (Scalar(beta) - head) * (1 / beta);
    reflector[1] = Scalar(negligible ? 0 : beta * largest);
  }
}

// w = tau y - |tau|^2 (v^H y) v / 2, where v^H y is real.
extern "C" __global__ void __launch_bounds__(THREADS)
    complete_reflector(const Scalar* __restrict__ y, Index length,
                       const Scalar* __restrict__ reflector, Scalar* left, Scalar* right,
                       Index leading) {
  const Scalar tau = reflector[0], *v = reflector + 2;
  Real dot = 0;
  EACH_OF_BLOCK(i, length) dot += real_part(conjugated(v[i]) * y[i]);
  const Real along = across_block(dot, Sum()) * squared_modulus(tau) / 2;
  EACH_OF_GRID(i, length) {
    left[i] = right[leading + i] = v[i];
    right[i] = left[leading + i] = tau * y[i] - v[i] * along;
  }
}

constexpr int WARPS = 8, PER_LANE = TILE_ROWS / 32, PER_WARP = TILE_COLUMNS / WARPS;

// Each entry of a tile below the diagonal adds to its row's sum, and its conjugate to its column's.
// A lane has several rows, so that a column's sum needs few shuffles for the bytes that are read.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    multiply_tiles(const Scalar* __restrict__ a, Index leading, Index height, Index width,
                   const int* __restrict__ rows, const int* __restrict__ columns, Scalar* of_rows,
                   Scalar* of_columns, const Scalar* __restrict__ v) {
  const int top = blockIdx.x * TILE_ROWS, left = blockIdx.y * TILE_COLUMNS, lane = threadIdx.x;
  if (rows[min(top + TILE_ROWS, int(height)) - 1] < columns[left]) return;

  int row[PER_LANE];
  Scalar of_v[PER_LANE], sums[PER_LANE];
  UNROLLED(k, PER_LANE) {
    row[k] = top + 32 * k + lane < height ? rows[top + 32 * k + lane] : -1;
    of_v[k] = row[k] < 0 ? Scalar(0) : v[row[k]];
    sums[k] = Scalar(0);
  }
  // Each lane looks up one of the warp's columns, and ends with that column's sum.
  const int first = left + threadIdx.y * PER_WARP;
  const bool has_column = lane < PER_WARP && first + lane < width;
  const int own_column = has_column ? columns[first + lane] : 0x7fffffff;
  const Scalar own_factor = has_column ? v[own_column] : Scalar(0);
  Scalar own_sum(0);
  const Scalar* entries = a + first * leading + top + lane;
  for (int pair = 0; pair < PER_WARP; pair += 2) {
    Scalar loaded[2][PER_LANE];
    int column[2];
    UNROLLED(c, 2) {
      column[c] = from_lane(own_column, pair + c);
      UNROLLED(k, PER_LANE)
        loaded[c][k] = row[k] >= column[c] ? entries[(pair + c) * leading + 32 * k] : Scalar(0);
    }
    UNROLLED(c, 2) {
      const Scalar factor = from_lane(own_factor, pair + c);
      Scalar sum(0);
      UNROLLED(k, PER_LANE) {
        sums[k] = multiply_add(loaded[c][k], factor, sums[k]);
        if (row[k] != column[c]) sum = multiply_add(conjugated(loaded[c][k]), of_v[k], sum);
      }
      for (int distance = 16; distance > 0; distance /= 2)
        sum = sum + from_lane(sum, lane ^ distance);
      if (lane == pair + c) own_sum = sum;
    }
  }
  if (has_column) of_columns[blockIdx.x * width + first + lane] = own_sum;

  __shared__ Scalar of_warp[WARPS][TILE_ROWS];
  UNROLLED(k, PER_LANE) of_warp[threadIdx.y][32 * k + lane] = sums[k];
  __syncthreads();
  if (const int i = threadIdx.y * 32 + lane; i < TILE_ROWS && top + i < height) {
    Scalar sum(0);
    UNROLLED(warp, WARPS) sum = sum + of_warp[warp][i];
    of_rows[blockIdx.y * height + top + i] = sum;
  }
}

// `places` has each index's local row, and then each one's local column, or -1. Blocks are (32,
// 16).
extern "C" __global__ void add_tiles(const Scalar* __restrict__ of_rows,
                                     const Scalar* __restrict__ of_columns, Index height,
                                     Index width, Index down, Index across,
                                     const int* __restrict__ places, Index order, Scalar* out) {
  __shared__ Scalar parts[16][32];
  const Index i = blockIdx.x * 32 + threadIdx.x;
  const int row = i < order ? places[i] : -1, column = i < order ? places[order + i] : -1;
  Scalar sum(0);
#pragma unroll 4
  for (Index t = threadIdx.y; row >= 0 && t < across; t += 16)
    sum = sum + of_rows[t * height + row];
#pragma unroll 4
  for (Index t = threadIdx.y; column >= 0 && t < down; t += 16)
    sum = sum + of_columns[t * width + column];
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y == 0 && i < order) {
    for (int part = 1; part < 16; ++part) sum = sum + parts[part][threadIdx.x];
    out[i] = sum;
  }
}
