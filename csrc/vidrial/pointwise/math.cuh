// PyTorch's pointwise operations, where C++ has none or means something else. Dividing an integer
// by zero gives zero, for a tile's padding may do it.
#pragma once

#include <cuda/std/bit>
#include <vidrial/core/layout.cuh>

namespace vidrial::pointwise {

template <class T>
inline constexpr bool is_real = cuda::std::is_floating_point_v<T>;

// The compiler never fuses these, so every kernel rounds a function alike.
template <class T>
VIDRIAL_FN T add(T a, T b) {
  if constexpr (is_same_v<T, float>) return __fadd_rn(a, b);
  else if constexpr (is_same_v<T, double>) return __dadd_rn(a, b);
  else return a + b;
}

template <class T>
VIDRIAL_FN T sub(T a, T b) {
  if constexpr (is_real<T>) return add(a, -b);
  else return a - b;
}

template <class T>
VIDRIAL_FN T mul(T a, T b) {
  if constexpr (is_same_v<T, float>) return __fmul_rn(a, b);
  else return a * b;
}

// For normal numbers these two round as IEEE's do. Those call a function for the others, and any
// call makes ptxas serialise all of a kernel's WGMMA.
VIDRIAL_FN float div(float a, float b) {
  const float rough = arch::approximate_reciprocal(b);
  const float reciprocal = fmaf(fmaf(-b, rough, 1), rough, rough), first = __fmul_rn(a, reciprocal);
  const float quotient = fmaf(fmaf(-b, first, a), reciprocal, first);
  return fabsf(quotient) < infinity && a != 0 ? quotient : __fmul_rn(a, rough);
}

template <class T>
VIDRIAL_FN T sqrt(T x) {
  if constexpr (is_same_v<T, float>) {
    const float reciprocal = rsqrtf(x), first = __fmul_rn(x, reciprocal);
    const float root = fmaf(fmaf(-first, first, x), 0.5f * reciprocal, first);
    return root == root ? root : arch::approximate_sqrt(x);
  } else {
    return ::sqrt(x);
  }
}

template <class T>
VIDRIAL_FN T div(T a, T b) {
  if constexpr (is_real<T>) return a / b;
  else return b == 0 ? 0 : b + 1 == 0 ? T(-uint64_t(a)) : a / b;
}

template <class T>
VIDRIAL_FN T reciprocal(T x) {
  return pointwise::div(T(1), x);
}

template <class T>
VIDRIAL_FN T fmod(T a, T b) {
  if constexpr (is_real<T>) return ::fmod(a, b);
  else return b == 0 || b + 1 == 0 ? 0 : a % b;
}

template <class T>
VIDRIAL_FN bool is_power_of_two(T x) {
  return x > 0 && (x & (x - 1)) == 0;
}

// It has the sign of `b`. The tests of `b` cost nothing where it is a constant.
template <class T>
VIDRIAL_FN T remainder(T a, T b) {
  if constexpr (!is_real<T>) {
    if (is_power_of_two(b)) return a & (b - 1);
  }
  const T rest = pointwise::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
VIDRIAL_FN T floor_divide(T a, T b) {
  if (is_power_of_two(b)) return a >> cuda::std::countr_zero(uint64_t(b));
  if (b > 0) return a < 0 ? ~(~a / b) : a / b;
  return pointwise::div(a, b) - (pointwise::fmod(a, b) > 0);
}

template <class T>
VIDRIAL_FN T pow(T base, T exponent) {
  if constexpr (is_real<T>) {
    return ::pow(base, exponent);
  } else {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    uint64_t result = 1;
    for (uint64_t square = base, bits = exponent; bits; bits >>= 1, square *= square)
      result *= bits & 1 ? square : 1;
    return result;
  }
}

template <class T>
VIDRIAL_FN T abs(T x) {
  if constexpr (is_real<T>) return ::fabs(x);
  else return x < 0 ? T(-cuda::std::make_unsigned_t<decltype(+x)>(x)) : x;
}

template <class T>
VIDRIAL_FN T sign(T x) {
  return (x > 0) - (x < 0);
}

template <class T>
VIDRIAL_FN bool signbit(T x) {
  return ::copysign(1.0, double(x)) < 0;
}

template <class T>
VIDRIAL_FN bool isfinite(T x) {
  return !is_real<T> || pointwise::abs(x) < infinity;
}

// Both pass a NaN on.
template <class T>
VIDRIAL_FN T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
VIDRIAL_FN T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

// Within 3e-5 of its value, in half the instructions of erff. The polynomial is a minimax fit to
// log2(erfc(x)) / x. Near zero the difference would cancel.
VIDRIAL_FN float approximate_erf(float x) {
  const float size = fabsf(x);
  float slope = fmaf(size, -0.00272214835f, 0.0290030606f);
  slope = fmaf(size, fmaf(size, fmaf(size, slope, -0.148244003f), -0.918570708f), -1.62789667f);
  const float small = 1.12837917f * x, large = copysignf(1 - fast_exp2(size * slope), x);
  return size < 0x1p-7f ? small : large;
}

template <class T>
VIDRIAL_FN T bitwise_not(T x) {
  if constexpr (is_same_v<T, bool>) return !x;
  else return ~x;
}

template <class T>
VIDRIAL_FN T shift_left(T x, T bits) {
  return uint64_t(bits) < 8 * sizeof(T) ? T(uint64_t(x) << bits) : 0;
}

template <class T>
VIDRIAL_FN T shift_right(T x, T bits) {
  return uint64_t(bits) < 8 * sizeof(T) ? x >> bits : -(x < 0);
}

}  // namespace vidrial::pointwise
