// A batch of tridiagonal systems in strided memory. systems.py fills in the same layout.
#include "scalar.cuh"

constexpr int MAX_AXES = 4;

struct Operand {
  Scalar* base;  // of row 0, which a diagonal of n - 1 entries may not have
  Index step;    // between rows; zero for a constant diagonal
  Index stride[MAX_AXES];
};

struct Systems {
  Operand dl, d, du, b, x;
  Index count, n, periodic;
  Index packets;  // whether partitions are full, contiguous and aligned in every operand
  Index axes, extent[MAX_AXES];  // of the batch, fastest first
};

// a x[i-1] + d x[i] + c x[i+1] = b
struct Row {
  Scalar a, d, c, b;

  __device__ Real size() const { return magnitude(a) + magnitude(d) + magnitude(c); }
  __device__ Scalar residual(Scalar before, Scalar x, Scalar after) const {
    return multiply_add(a, before, multiply_add(d, x, multiply_add(c, after, -b)));
  }
};

// One system of the batch.
struct System {
  const Systems& all;
  const Scalar *dl, *d, *du, *b;
  Scalar* x;

  __device__ System(const Systems& s, Index flat)
      : all(s), dl(s.dl.base), d(s.d.base), du(s.du.base), b(s.b.base), x(s.x.base) {
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; ++axis) {
      if (axis >= s.axes) break;
      const Index rest = axis + 1 < s.axes ? flat / s.extent[axis] : 0;
      const Index i = flat - rest * s.extent[axis];
      dl += i * s.dl.stride[axis];
      d += i * s.d.stride[axis];
      du += i * s.du.stride[axis];
      b += i * s.b.stride[axis];
      x += i * s.x.stride[axis];
      flat = rest;
    }
  }

  // Entries that point outside are never read.
  __device__ Row row(Index i) const {
    return {i > 0 || all.periodic ? dl[i * all.dl.step] : Scalar(0), d[i * all.d.step],
            i < all.n - 1 || all.periodic ? du[i * all.du.step] : Scalar(0), b[i * all.b.step]};
  }
  __device__ Scalar& unknown(Index i) const { return x[i * all.x.step]; }
};
