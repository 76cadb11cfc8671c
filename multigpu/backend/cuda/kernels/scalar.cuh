// The element type `Scalar`, chosen by the macros REAL (float or double) and IS_COMPLEX.

typedef long long Index;

// A loop that must be unrolled, so that the arrays it indexes stay in registers.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;
  Complex() = default;
  __device__ Complex(R real, R imag = 0) : re(real), im(imag) {}
  template <class S>
  __device__ explicit Complex(Complex<S> z) : re(z.re), im(z.im) {}

  __device__ Complex operator-() const { return {-re, -im}; }
  __device__ Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  __device__ Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  __device__ Complex operator*(R x) const { return {re * x, im * x}; }
  __device__ Complex operator*(Complex z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
};

typedef REAL Real;
#if IS_COMPLEX
template <class R>
using ScalarOver = Complex<R>;
#else
template <class R>
using ScalarOver = R;
#endif
typedef ScalarOver<Real> Scalar;

[[maybe_unused]] constexpr Real EPSILON = sizeof(Real) == 8 ? 2.220446049250313e-16 : 1.1920929e-7;
[[maybe_unused]] constexpr Real SMALLEST_NORMAL =
    sizeof(Real) == 8 ? 2.2250738585072014e-308 : 1.17549436e-38;
[[maybe_unused]] constexpr unsigned WHOLE_WARP = 0xffffffff;

__device__ inline Real not_a_number() { return __int_as_float(0x7fffffff); }

// The exponent of a normal number, and the power of two with such an exponent.
__device__ inline int exponent_of(float x) { return (__float_as_int(x) >> 23 & 0xff) - 127; }
__device__ inline int exponent_of(double x) { return (__double2hiint(x) >> 20 & 0x7ff) - 1023; }
template <class R>
__device__ R power_of_two(int exponent) {
  if (sizeof(R) == 4) return __int_as_float((exponent + 127) << 23);
  return __hiloint2double((exponent + 1023) << 20, 0);
}

// x * y + z, in fused multiply-adds.
template <class R>
__device__ R multiply_add(R x, R y, R z) {
  return fma(x, y, z);
}
template <class R>
__device__ Complex<R> multiply_add(Complex<R> x, Complex<R> y, Complex<R> z) {
  return {fma(x.re, y.re, fma(-x.im, y.im, z.re)), fma(x.re, y.im, fma(x.im, y.re, z.im))};
}

// |re| + |im|: within a factor of 1.5 of the modulus, without a square root.
template <class R>
__device__ R magnitude(R x) {
  return fabs(x);
}
template <class R>
__device__ R magnitude(Complex<R> z) {
  return fabs(z.re) + fabs(z.im);
}

template <class R>
__device__ R modulus(R x) {
  return fabs(x);
}
template <class R>
__device__ R modulus(Complex<R> z) {
  return hypot(z.re, z.im);
}

template <class R>
__device__ R real_part(R x) {
  return x;
}
template <class R>
__device__ R real_part(Complex<R> z) {
  return z.re;
}

template <class R>
__device__ R conjugated(R x) {
  return x;
}
template <class R>
__device__ Complex<R> conjugated(Complex<R> z) {
  return {z.re, -z.im};
}

template <class R>
__device__ R squared_modulus(R x) {
  return x * x;
}
template <class R>
__device__ R squared_modulus(Complex<R> z) {
  return z.re * z.re + z.im * z.im;
}

template <class R>
__device__ bool is_finite(R x) {
  return isfinite(x);
}
template <class R>
__device__ bool is_finite(Complex<R> z) {
  return isfinite(z.re) && isfinite(z.im);
}

template <class R>
__device__ R reciprocal(R x) {
  return R(1) / x;
}
// Smith's formula, which does not overflow where the result is representable.
template <class R>
__device__ Complex<R> reciprocal(Complex<R> z) {
  const bool wide = fabs(z.re) >= fabs(z.im);
  const R large = wide ? z.re : z.im, small = wide ? z.im : z.re;
  const R ratio = small / large, scale = R(1) / fma(ratio, small, large);
  return {wide ? scale : ratio * scale, wide ? -ratio * scale : -scale};
}

// To within an ulp or two, and wrong near the ends of the range: for results that get checked.
__device__ inline float quick_reciprocal(float x) { return __fdividef(1, x); }
__device__ inline double quick_reciprocal(double x) {
  double guess;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(x));
  const double error = fma(-x, guess, 1.0);
  return fma(guess, fma(error, error, error), guess);
}
template <class R>
__device__ Complex<R> quick_reciprocal(Complex<R> z) {
  return Complex<R>(z.re, -z.im) * quick_reciprocal(squared_modulus(z));
}

template <class R>
__device__ R from_lane(R x, int lane) {
  return __shfl_sync(WHOLE_WARP, x, lane);
}
template <class R>
__device__ Complex<R> from_lane(Complex<R> z, int lane) {
  return {from_lane(z.re, lane), from_lane(z.im, lane)};
}

struct Sum {
  template <class R>
  __device__ R operator()(R x, R y) const {
    return x + y;
  }
};
struct Maximum {
  template <class R>
  __device__ R operator()(R x, R y) const {
    return fmax(x, y);
  }
};

// Every lane gets the same bits, because each step is symmetric in its two lanes.
template <class R, class Combine>
__device__ R across_warp(R x, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
  return x;
}

// COUNT neighbouring elements, which move in the widest loads and stores that their size allows.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT % 16 == 0  ? 16
               : sizeof(T) * COUNT % 8 == 0 ? 8
                                            : 4) Packet {
  T at[COUNT];
};

__device__ constexpr double inverse_factorial(int k) {
  double factorial = 1;
  for (int i = 2; i <= k; ++i) factorial *= i;
  return 1 / factorial;
}
