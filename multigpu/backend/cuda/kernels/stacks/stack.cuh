// What all kernels for stacks share: strided operands, and the checks that they make in passing.
//
// A kernel only has to notice that a matrix is unusual, and doubt it. The careful path then does
// that matrix again, and it alone scales extreme operands, raises errors and warns.
#include "scalar.cuh"

#define UNROLLED_FROM(i, first, end) _Pragma("unroll") for (int i = (first); i < (end); ++i)

// A stack whose batch has one axis or two. Strides count entries. fused/launch.py fills this in.
struct Operand {
  const Scalar* base;
  Index outer, inner, extent;  // The extent is the inner axis's, or zero if it is the only one.
  Index block, row, column;    // Only a stack of block diagonals has a stride between blocks.
  Index packed;  // Each matrix is C-contiguous, and aligned for the widest loads of its rows.

  __device__ Index offset(Index matrix) const {
    return extent ? matrix / extent * outer + matrix % extent * inner : matrix * inner;
  }
};

struct Batch {
  unsigned char* doubtful;  // These are the bytes of `Flags` in flags.py.
  Index count;

  __device__ void doubt(Index matrix) const { doubtful[matrix] = doubtful[count] = 1; }
  __device__ void note_growth(Index matrix) const {
    doubtful[count + 2 + matrix] = doubtful[count + 1] = 1;
  }
};

constexpr bool IS_DOUBLE = sizeof(Real) == 8;

// Pivots and norms in this range have squares and reciprocals that are far from the dtype's ends.
__device__ inline bool is_moderate(Real size) {
  constexpr Real LIMIT = IS_DOUBLE ? 0x1p480 : 0x1p50;
  return size >= 1 / LIMIT && size <= LIMIT;
}

// This is `is_safe` of exponents.py, for the 1-norm of a right-hand side.
__device__ inline bool is_safe_side(Real size) {
  constexpr Real LEAST = SMALLEST_NORMAL / (EPSILON * EPSILON);
  return size == 0 || (size >= LEAST && size <= 1 / LEAST);
}

// The solution of a random right-hand side shows the size of the inverse: see batched/probes.py.
// All the probes of a matrix miss its worst direction by the margin about once in 10^8 times.
[[maybe_unused]] constexpr int PROBES = IS_DOUBLE ? 2 : 4;
[[maybe_unused]] constexpr Real PROBE_MARGIN = IS_DOUBLE ? 1e4 : 1e2;

// Entries are spread evenly between -2 and 2.
__device__ inline Real probe_entry(int probe, int i) {
  unsigned bits = (i * 16 + probe + 1) * 0x9e3779b9u;
  bits = (bits ^ bits >> 15) * 0x85ebca6bu;
  return Real(int(bits ^ bits << 13)) * Real(0x1p-30);
}

__device__ inline bool is_well_conditioned(Real norm, Real norm_of_inverse) {
  return norm * norm_of_inverse * EPSILON < 0.5;
}

// A Hermitian matrix's diagonal counts as real, but NaN in its imaginary part must still show.
__device__ inline Scalar as_diagonal(Scalar x) {
  return Scalar(real_part(x) + real_part(x * (x - x)));
}

// The square root, rounded so well that a perfect square has its exact one.
__device__ inline Real quick_root(Real x) {
  const Real inverse = rsqrt(x), root = x * inverse;
  return fma(fma(-root, root, x), Real(0.5) * inverse, root);
}

// The product of the pivots, as a number near 1 and an exponent, so that it never overflows.
struct Determinant {
  ScalarOver<double> mantissa;
  int exponent;

  __device__ void multiply(Scalar pivot, bool swapped) {
    mantissa = mantissa * ScalarOver<double>(swapped ? -pivot : pivot);
    const int excess = exponent_of(magnitude(mantissa));
    mantissa = mantissa * power_of_two<double>(-excess);
    exponent += excess;
  }

  // Given `logs`, this stores the sign in `values`. Returns whether the result is in range.
  __device__ bool store(Index matrix, Scalar* values, Real* logs) const {
    if (logs) {
      const double size = modulus(mantissa);
      values[matrix] = Scalar(IS_COMPLEX ? mantissa * (1 / size)
                                         : ScalarOver<double>(real_part(mantissa) < 0 ? -1 : 1));
      logs[matrix] = log(Real(size)) + exponent * 0.6931471805599453;
      return true;
    }
    const int half = max(min(exponent, 2000), -2000) / 2,
              rest = max(min(exponent, 2000), -2000) - half;
    const Scalar value(mantissa * power_of_two<double>(half) * power_of_two<double>(rest));
    values[matrix] = value;
    return is_finite(value);
  }
};
