// Inner products that ride along with a kernel, in double precision and in a fixed order.

#include "scalar.cuh"

typedef ScalarOver<double> Wide;

__device__ inline double read_afresh(const double* x) { return *(const volatile double*)x; }
__device__ inline Complex<double> read_afresh(const Complex<double>* z) {
  return {read_afresh(&z->re), read_afresh(&z->im)};
}

// Valid in thread 0.
__device__ Wide across_block(Wide x) {
  __shared__ Wide of_warp[THREADS / 32];
  for (int distance = 16; distance > 0; distance /= 2)
    x = x + from_lane(x, (threadIdx.x % 32) ^ distance);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  for (int warp = 1; warp < THREADS / 32; ++warp) x = x + of_warp[warp];
  return x;
}

struct Dots {
  const Scalar* with[2];  // or null
  Wide *results, *of_block;
  unsigned* finished;  // zero between launches

  // `value` is about to be stored as out[i].
  __device__ void add(Wide (&sums)[2], const Scalar* out, Index i, Scalar value) const {
    UNROLLED(d, 2) {
      if (with[d])
        sums[d] = multiply_add(conjugated(Wide(with[d] == out ? value : with[d][i])), Wide(value),
                               sums[d]);
    }
  }

  // The block that finishes last adds up all the blocks' sums.
  __device__ void finish(const Wide (&sums)[2]) const {
    if (!with[0]) return;
    UNROLLED(d, 2) {
      if (!with[d]) continue;
      const Wide sum = across_block(sums[d]);
      if (threadIdx.x == 0) of_block[2 * blockIdx.x + d] = sum;
    }
    __threadfence();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(finished, 1u) == gridDim.x - 1)) return;
    __threadfence();
    UNROLLED(d, 2) {
      if (!with[d]) continue;
      Wide sum(0);
      for (int block = threadIdx.x; block < gridDim.x; block += THREADS)
        sum = sum + read_afresh(of_block + 2 * block + d);
      sum = across_block(sum);
      if (threadIdx.x == 0) results[d] = sum, *finished = 0;
    }
  }
};
