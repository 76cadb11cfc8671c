// A matrix of short rows times a narrow row-major block: out = A x, or given r, a step of a
// three-term recurrence, out = scale (A x - centre own) + r weights - out.
//
// A thread has one packet of one row of `out`. A block first copies its rows' entries to shared
// memory side by side, so that each is loaded once.
#include "scalar.cuh"

constexpr int STAGED = sizeof(Scalar) == 16 ? 4 * THREADS : 8 * THREADS;

template <int COUNT>
__device__ void multiply(const int* __restrict__ indptr, const int* __restrict__ indices,
                         const Scalar* __restrict__ data,
                         const Packet<Scalar, COUNT>* __restrict__ x, Packet<Scalar, COUNT>* out,
                         Index rows, unsigned packets,
                         const Packet<Scalar, COUNT>* __restrict__ own,
                         const Packet<Scalar, COUNT>* __restrict__ r,
                         const Packet<Scalar, COUNT>* __restrict__ weights, Real scale,
                         Real centre) {
  typedef Packet<Scalar, COUNT> Part;
  __shared__ int columns[STAGED];
  __shared__ Scalar entries[STAGED];
  const unsigned height = THREADS / packets, packet = threadIdx.x % packets;
  const Index top = Index(blockIdx.x) * height, bottom = min(top + height, rows);
  const Index row = top + threadIdx.x / packets, at = row * packets + packet;
  const unsigned begin = indptr[min(row, bottom)], end = indptr[min(row + 1, bottom)];
  const unsigned first = indptr[top], last = indptr[bottom];

  Part sum;
  UNROLLED(k, COUNT) sum.at[k] = Scalar(0);
  for (unsigned base = first; base < last; base += STAGED) {
    if (base != first) __syncthreads();
    UNROLLED(k, STAGED / THREADS) {
      if (const unsigned i = k * THREADS + threadIdx.x; base + i < last)
        columns[i] = indices[base + i], entries[i] = data[base + i];
    }
    __syncthreads();
    const int stop = max(min(end, base + STAGED), base) - base;
#pragma unroll 4
    for (int i = max(begin, base) - base; i < stop; ++i) {
      const Part factors = x[Index(columns[i]) * packets + packet];
      UNROLLED(k, COUNT) sum.at[k] = multiply_add(entries[i], factors.at[k], sum.at[k]);
    }
  }
  if (row >= bottom) return;
  if (r) {
    const Part here = own[at], older = out[at], source = r[at], weight = weights[packet];
    UNROLLED(k, COUNT) {
      const Scalar shifted = (sum.at[k] - here.at[k] * centre) * scale;
      sum.at[k] = multiply_add(source.at[k], weight.at[k], shifted - older.at[k]);
    }
  }
  out[at] = sum;
}

#define KERNEL(name, COUNT)                                                                        \
  extern "C" __global__ void __launch_bounds__(THREADS)                                            \
      name(const int* indptr, const int* indices, const Scalar* data,                              \
           const Packet<Scalar, COUNT>* x, Packet<Scalar, COUNT>* out, Index rows, Index packets,  \
           const Packet<Scalar, COUNT>* own, const Packet<Scalar, COUNT>* r,                       \
           const Packet<Scalar, COUNT>* weights, Real scale, Real centre) {                        \
    multiply<COUNT>(indptr, indices, data, x, out, rows, packets, own, r, weights, scale, centre); \
  }
KERNEL(singly, 1)
KERNEL(in_packets, 16 / sizeof(Scalar))
