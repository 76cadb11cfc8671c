// A batch of band systems in strided memory, with REACH diagonals on each side of the main one,
// and how it is dealt to threads. systems.py fills in the same layouts.
#include "scalar.cuh"
#include "growth.cuh"

constexpr int MAX_AXES = 4, DIAGONALS = 2 * REACH + 1;
constexpr int RIGHT_SIDE = DIAGONALS, SOLUTION = DIAGONALS + 1, OPERANDS = DIAGONALS + 2;

struct Systems {
  Scalar* base[OPERANDS];  // of row 0, which a short diagonal may not have
  Index step[OPERANDS];    // between rows; zero for a constant diagonal
  Index stride[MAX_AXES][OPERANDS];
  Index extent[MAX_AXES], axes;  // of the batch, fastest first
  Index count, n, periodic;
};

// One system of the batch.
struct System {
  const Systems& all;
  Scalar* base[OPERANDS];

  __device__ System(const Systems& systems, Index flat) : all(systems) {
    UNROLLED(k, OPERANDS) base[k] = all.base[k];
    int axis = 0;
#pragma unroll 1
    for (; axis + 1 < all.axes; ++axis) {
      const Index rest = flat / all.extent[axis], i = flat - rest * all.extent[axis];
      UNROLLED(k, OPERANDS) base[k] += i * all.stride[axis][k];
      flat = rest;
    }
    UNROLLED(k, OPERANDS) base[k] += flat * all.stride[axis][k];
  }

  __device__ Scalar& at(int operand, Index i) const { return base[operand][i * all.step[operand]]; }
};

// A block takes 2^across_bits systems side by side, so that systems which are neighbours in memory
// are read together, and 2^along_bits partitions of each.
struct Tiling {
  unsigned char* rejected;           // the bytes of `Flags` in flags.py
  Index parts, quotient, remainder;  // rows = parts * quotient + remainder
  Index along_bits, across_bits;
  double pivot_floor;

  __device__ int along() const { return threadIdx.x >> across_bits & ((1 << along_bits) - 1); }
  __device__ int across() const { return threadIdx.x & ((1 << across_bits) - 1); }
  // The thread's system, where a block holds whole systems.
  __device__ Index system() const {
    const Index team = (Index(blockIdx.x) * blockDim.x + threadIdx.x) >> (along_bits + across_bits);
    return (team << across_bits) + across();
  }
  __device__ void reject(Index system, Index count) const {
    rejected[system] = rejected[count] = 1;
  }
  __device__ void note_growth(Index system, Index count) const {
    rejected[count + 2 + system] = rejected[count + 1] = 1;
  }
};
