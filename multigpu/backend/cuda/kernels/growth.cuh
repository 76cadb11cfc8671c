// Noticing that a solution has grown beside its right-hand side, as a singular system's does. The
// limit is GROWTH_BITS of protocol.py, and batched/sensitivity.py judges the systems that pass it.

constexpr Real GROWTH_LIMIT = 0x1p10f * EPSILON;

// Rows are scaled by powers of two, so that pivots can be compared across them.
__device__ inline Real scale_of_row(Real largest) {
  return power_of_two<Real>(
      -1 - exponent_of(min(max(largest, SMALLEST_NORMAL), Real(0.25) / SMALLEST_NORMAL)));
}

// A level is the logarithm of a quotient, roughly and in fixed point, so it needs no division.
typedef unsigned Level;

__device__ inline unsigned leading_bits(float x) { return __float_as_int(x) & 0x7fffffff; }
__device__ inline unsigned leading_bits(double x) { return __double2hiint(x) & 0x7fffffff; }
template <class R>
__device__ unsigned leading_bits(Complex<R> z) {
  return max(leading_bits(z.re), leading_bits(z.im));
}

// The `weight` has the leading bits of the largest coefficient in the row of this entry of b.
template <class T>
__device__ Level level_of(T entry, unsigned weight = leading_bits(Real(1))) {
  return leading_bits(entry) + (0x7fffffff - weight);
}

// The `drive` is the highest level in the right-hand side.
__device__ inline bool has_grown(Real size, Level drive) {
  return size * GROWTH_LIMIT > 0 && level_of(size * GROWTH_LIMIT) > drive;
}

// This is the highest level among the lanes that differ only in the bits from FIRST up to END.
template <int FIRST, int END>
__device__ Level highest(Level level) {
#if __CUDA_ARCH__ >= 800
  if constexpr (FIRST == 0 && END == 5)
    level = __reduce_max_sync(WHOLE_WARP, level);
  else
#endif
    UNROLLED(bit, END - FIRST)
      level = max(level, __shfl_xor_sync(WHOLE_WARP, level, 1 << FIRST + bit));
  return level;
}

// This raises the drive of a system that spans blocks. Every lane of the warp must call it.
__device__ inline void raise_drive(Level* drive, Level level) {
  if (__all_sync(WHOLE_WARP, Index(drive) == from_lane(Index(drive), 0))) {
    level = highest<0, 5>(level);
    if (threadIdx.x % 32) return;
  }
  if (level > *static_cast<volatile Level*>(drive)) atomicMax(drive, level);
}
