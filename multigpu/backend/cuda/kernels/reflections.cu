// Making and applying one Householder reflection for each matrix of a stack: see columnwise.py.
// Blocks are (lanes, vectors) threads, where lanes is a power of two. Strides count entries.
#include "scalar.cuh"

__device__ inline Index vector_number() { return Index(blockIdx.x) * blockDim.y + threadIdx.y; }

// Every thread of the block must call this, and gets the result for its own vector. A kernel may
// call it once for each `Combine`, which has its own shared memory.
template <class T, class Combine>
__device__ T across_lanes(T x, Combine combine) {
  __shared__ T parts[THREADS];
  T* const own = parts + threadIdx.y * blockDim.x;
  own[threadIdx.x] = x;
  __syncthreads();
  for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2) {
    if (threadIdx.x < distance)
      own[threadIdx.x] = combine(own[threadIdx.x], own[threadIdx.x + distance]);
    __syncthreads();
  }
  return own[0];
}

#if IS_COMPLEX
__device__ inline Scalar over(Scalar z, Real x) { return {z.re / x, z.im / x}; }
// The divisor is of moderate size, so its square is in range.
__device__ inline Scalar over(Scalar z, Scalar w) {
  return over(z * conjugated(w), squared_modulus(w));
}
#else
__device__ inline Real over(Real x, Real y) { return x / y; }
#endif

// As LAPACK's larfg, for each of `count` vectors: sets tau, and leaves beta and then v[1:] in x.
extern "C" __global__ void __launch_bounds__(THREADS)
    make_reflections(Index count, Index length, Scalar* x, Index x_matrix, Index x_row, Scalar* tau,
                     Index tau_matrix) {
  const Index matrix = vector_number(), end = matrix < count ? length : 0;
  x += matrix * x_matrix;
  const Scalar first = end ? x[0] : Scalar(0);

  // Squares must neither overflow nor lose digits by underflow.
  Real largest = 0, squares = 0;
  for (Index i = threadIdx.x; i < end; i += blockDim.x)
    largest = fmax(largest, modulus(x[i * x_row]));
  largest = across_lanes(largest, Maximum());
  const bool small = largest < 4 * SMALLEST_NORMAL;
  const Real scale = small ? 1 : 1 / largest;
  for (Index i = threadIdx.x; i < end; i += blockDim.x)
    squares += squared_modulus(x[i * x_row] * scale);
  squares = across_lanes(squares, Sum());
  const bool negligible = small && !isnan(squares);  // The maximum passes over NaN.

  const Scalar head = first * scale;
  const Real norm = negligible ? 1 : sqrt(squares), beta = -copysign(norm, real_part(head));
  for (Index i = threadIdx.x; i < end; i += blockDim.x)
    if (i) x[i * x_row] = over(x[i * x_row] * scale, head - Scalar(beta));
  if (end && threadIdx.x == 0) {
    x[0] = Scalar(negligible ? 0 : beta * largest);
    tau[matrix * tau_matrix] = negligible ? Scalar(0) : over(Scalar(beta) - head, beta);
  }
}

// c = (I - tau v v^H) c for each of `count` columns in all, where v[0] is taken to be 1.
extern "C" __global__ void __launch_bounds__(THREADS)
    apply_reflections(Index count, Index length, Index columns, const Scalar* v, Index v_matrix,
                      Index v_row, const Scalar* tau, Index tau_matrix, Scalar* c, Index c_matrix,
                      Index c_row, Index c_column) {
  const Index matrix = vector_number() / columns, end = vector_number() < count ? length : 0;
  v += matrix * v_matrix;
  c += matrix * c_matrix + vector_number() % columns * c_column;
  const auto entry = [=](Index i) { return i ? v[i * v_row] : Scalar(1); };

  Scalar dot(0);
  for (Index i = threadIdx.x; i < end; i += blockDim.x)
    dot = multiply_add(conjugated(entry(i)), c[i * c_row], dot);
  dot = across_lanes(dot, Sum());
  const Scalar factor = end ? -(tau[matrix * tau_matrix] * dot) : Scalar(0);
  for (Index i = threadIdx.x; i < end; i += blockDim.x)
    c[i * c_row] = multiply_add(entry(i), factor, c[i * c_row]);
}
