// For kernels that give a whole block to each matrix.

// Every thread of the block must call this, and gets the same result.
template <class Combine>
__device__ Real across_block(Real x, Combine combine) {
  __shared__ Real of_warps[32];
  x = across_warp(x, combine);
  __syncthreads();
  of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warps[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) x = combine(x, of_warps[warp]);
  return x;
}
