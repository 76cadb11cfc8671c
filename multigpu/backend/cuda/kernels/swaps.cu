// What follows from the pivots of an LU factorization.
#include "scalar.cuh"

// For each of `count` matrices, where its rows come from after `swaps` pivots that count from 1.
extern "C" __global__ void row_orders(const int* __restrict__ pivots, Index count, Index rows,
                                      Index swaps, Index* orders) {
  const Index matrix = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (matrix >= count) return;
  Index* order = orders + matrix * rows;
  for (Index i = 0; i < rows; ++i) order[i] = i;
  for (Index i = 0; i < swaps; ++i) {
    // After a breakdown, cuBLAS's pivots may lie outside the matrix.
    const Index other = min(max(Index(pivots[matrix * swaps + i]), Index(1)), rows) - 1;
    const Index moved = order[other];
    order[other] = order[i];
    order[i] = moved;
  }
}
