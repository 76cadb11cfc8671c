// Moving the entries of column-major matrices: banded copies and row swaps.
#include "scalar.cuh"

constexpr int TILE = 32, TILES_PER_BLOCK = 4, WARPS = 8;

// out = the entries of a with low <= i - j <= high, and zero elsewhere. Adds the 1-norm of each
// column to `sums`, unless that is null. One coalesced read and one write, for a in either order.
// Blocks are (TILE, WARPS) threads, and cover TILES_PER_BLOCK * TILE rows of TILE columns.
extern "C" __global__ void __launch_bounds__(TILE* WARPS)
    copy_band(const Scalar* __restrict__ a, Index row_stride, Index column_stride,
              Scalar* __restrict__ out, Index leading, Index rows, Index columns, Index low,
              Index high, double* sums) {
  __shared__ Scalar tile[TILE][TILE + 1];
  const unsigned down = (rows + TILE * TILES_PER_BLOCK - 1) / (TILE * TILES_PER_BLOCK);
  const Index left = Index(blockIdx.x / down) * TILE;
  const bool row_major = llabs(column_stride) < llabs(row_stride);
  double sum[TILE / WARPS] = {};

  for (int t = 0; t < TILES_PER_BLOCK; ++t) {
    const Index top = (Index(blockIdx.x % down) * TILES_PER_BLOCK + t) * TILE;
    UNROLLED(k, TILE / WARPS) {
      const int slow = threadIdx.y + k * WARPS;
      const int r = row_major ? slow : threadIdx.x, c = row_major ? threadIdx.x : slow;
      const Index i = top + r, j = left + c;
      const bool wanted = i < rows && j < columns && low <= i - j && i - j <= high;
      tile[c][r] = wanted ? a[i * row_stride + j * column_stride] : Scalar(0);
    }
    __syncthreads();
    UNROLLED(k, TILE / WARPS) {
      const int c = threadIdx.y + k * WARPS;
      const Index i = top + threadIdx.x, j = left + c;
      const Scalar value = tile[c][threadIdx.x];
      if (i < rows && j < columns) out[i + j * leading] = value;
      if (sums) sum[k] += modulus(value);
    }
    __syncthreads();
  }

  if (!sums) return;
  UNROLLED(k, TILE / WARPS) {
    const Index j = left + threadIdx.y + k * WARPS;
    const double total = across_warp(sum[k], Sum());
    if (threadIdx.x == 0 && j < columns && total != 0) atomicAdd(sums + j, total);
  }
}

// LAPACK's swaps (row i with row pivot[i], in order) depend on each other. A run of them is
// restated here as independent moves, so that a block can apply the whole run at once.
constexpr int SWAP_THREADS = 512, SWAPS_PER_THREAD = 4, RUN = SWAP_THREADS * SWAPS_PER_THREAD;

struct Swap {
  int pivot;         // the row that row i is swapped with
  int source;        // where row i's value comes from, once the run has been applied
  int pivot_source;  // and the pivot row's
};

// One thread for each of cuSOLVER's pivots, which count from 1, in blocks that divide RUN.
extern "C" __global__ void trace_swaps(const Index* __restrict__ pivots, Index count, Swap* swaps) {
  __shared__ int run[RUN];
  const int i = blockIdx.x * blockDim.x + threadIdx.x, first = i / RUN * RUN;
  const int length = min(int(count) - first, RUN);
  for (int k = threadIdx.x; k < length; k += blockDim.x) run[k] = pivots[first + k] - 1;
  __syncthreads();
  if (i >= count) return;

  Swap swap = {run[i - first], i, run[i - first]};
#pragma unroll 8
  for (int k = length - 1; k >= 0; --k) {
    const int one = first + k, other = run[k];
    const auto before = [=](int row) { return row == one ? other : row == other ? one : row; };
    swap.source = before(swap.source);
    swap.pivot_source = before(swap.pivot_source);
  }
  swaps[i] = swap;
}

// One block for each column. Only the entries that move are read and written, once each.
extern "C" __global__ void __launch_bounds__(SWAP_THREADS)
    swap_rows(Scalar* a, Index leading, const Swap* __restrict__ swaps, Index count, Index undo) {
  Scalar* column = a + blockIdx.x * leading;
  const int runs = (count + RUN - 1) / RUN;
  for (int r = 0; r < runs; ++r) {
    const int first = (undo ? runs - 1 - r : r) * RUN;
    Scalar value[2 * SWAPS_PER_THREAD];
    int target[2 * SWAPS_PER_THREAD];
    UNROLLED(k, SWAPS_PER_THREAD) {
      const int i = first + k * SWAP_THREADS + threadIdx.x;
      const Swap swap = i < count ? swaps[i] : Swap{i, i, i};
      const auto fetch = [&](int slot, int to, int from, bool wanted) {
        target[slot] = wanted && to != from ? (undo ? from : to) : -1;
        if (target[slot] >= 0) value[slot] = column[undo ? to : from];
      };
      fetch(2 * k, i, swap.source, true);
      // A pivot row inside the run is moved by its own thread.
      fetch(2 * k + 1, swap.pivot, swap.pivot_source, swap.pivot >= min(first + RUN, int(count)));
    }
    __syncthreads();
    UNROLLED(k, 2 * SWAPS_PER_THREAD)
      if (target[k] >= 0) column[target[k]] = value[k];
    __syncthreads();
  }
}

// For each of `count` matrices, where its rows come from after `swaps` pivots that count from 1.
extern "C" __global__ void row_orders(const int* __restrict__ pivots, Index count, Index rows,
                                      Index swaps, Index* orders) {
  const Index matrix = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (matrix >= count) return;
  Index* order = orders + matrix * rows;
  for (Index i = 0; i < rows; ++i) order[i] = i;
  for (Index i = 0; i < swaps; ++i) {
    const Index other = pivots[matrix * swaps + i] - 1, moved = order[other];
    order[other] = order[i];
    order[i] = moved;
  }
}

// Writes `code` to `info` if any of `count` entries, `step` apart, is not finite.
extern "C" __global__ void check_diagonal(const Scalar* a, Index step, Index count, int* info,
                                          Index code) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count && !is_finite(a[i * step])) *info = code;
}
