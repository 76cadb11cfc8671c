// Row swaps, and what else follows from the pivots of an LU factorization.
#include "scalar.cuh"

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
