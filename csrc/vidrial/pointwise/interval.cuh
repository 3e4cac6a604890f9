// Interval arithmetic, which bounds a traced function over a block of inputs. A bool is 0 or 1.
// The functions have the names of the primitives, and `of<T>` must follow each.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial::pointwise {

// Either finite, or `unknown`, which also stands for NaN.
struct Interval {
  double low = -infinity, high = infinity;

  VIDRIAL_FN bool known() const { return low > -infinity && high < infinity; }
};

namespace interval {

VIDRIAL_FN Interval unknown() { return {}; }

// As values of T: rounded, which keeps their order, or unknown if they may have wrapped.
template <class T>
VIDRIAL_FN Interval of(Interval x) {
  using Limits = cuda::std::numeric_limits<T>;
  constexpr double largest_exact = 0x1p50;  // even when divided
  if constexpr (is_same_v<T, bool>) return x.known() ? x : Interval{0, 1};
  else if constexpr (is_same_v<T, float>) x = {float(x.low), float(x.high)};
  else if constexpr (Limits::is_integer) {
    if (x.low < fmax(Limits::min(), -largest_exact) || x.high > fmin(Limits::max(), largest_exact))
      return {};
  }
  return x.known() ? x : Interval{};
}

VIDRIAL_FN Interval exactly(double x) { return of<double>({x, x}); }
VIDRIAL_FN Interval hull(Interval a, Interval b) {
  return {fmin(a.low, b.low), fmax(a.high, b.high)};
}

// For a function that is monotonic in each operand.
template <class F>
VIDRIAL_FN Interval corners(Interval a, Interval b, F&& f) {
  if (!a.known() || !b.known()) return {};
  return hull(hull(exactly(f(a.low, b.low)), exactly(f(a.low, b.high))),
              hull(exactly(f(a.high, b.low)), exactly(f(a.high, b.high))));
}

VIDRIAL_FN Interval neg(Interval x) { return {-x.high, -x.low}; }
VIDRIAL_FN Interval abs(Interval x) {
  return {fmax(0., fmax(x.low, -x.high)), fmax(-x.low, x.high)};
}
VIDRIAL_FN Interval add(Interval a, Interval b) { return {a.low + b.low, a.high + b.high}; }
VIDRIAL_FN Interval sub(Interval a, Interval b) { return add(a, neg(b)); }
VIDRIAL_FN Interval mul(Interval a, Interval b) {
  return corners(a, b, [](double x, double y) { return x * y; });
}
VIDRIAL_FN Interval floor_divide(Interval a, Interval b) {
  return b.low > 0 ? corners(a, b, [](double x, double y) { return floor(x / y); }) : Interval{};
}
VIDRIAL_FN Interval maximum(Interval a, Interval b) {
  return corners(a, b, [](double x, double y) { return fmax(x, y); });
}
VIDRIAL_FN Interval minimum(Interval a, Interval b) { return neg(maximum(neg(a), neg(b))); }

VIDRIAL_FN Interval lt(Interval a, Interval b) {
  return {double(a.high < b.low), double(a.low < b.high)};
}
VIDRIAL_FN Interval le(Interval a, Interval b) {
  return {double(a.high <= b.low), double(a.low <= b.high)};
}
VIDRIAL_FN Interval gt(Interval a, Interval b) { return lt(b, a); }
VIDRIAL_FN Interval ge(Interval a, Interval b) { return le(b, a); }

// These four are for bools alone.
VIDRIAL_FN Interval bitwise_not(Interval x) { return {1 - x.high, 1 - x.low}; }
VIDRIAL_FN Interval bitwise_and(Interval a, Interval b) { return minimum(a, b); }
VIDRIAL_FN Interval bitwise_or(Interval a, Interval b) { return maximum(a, b); }
VIDRIAL_FN Interval bitwise_xor(Interval a, Interval b) { return bitwise_or(lt(a, b), lt(b, a)); }

VIDRIAL_FN Interval eq(Interval a, Interval b) { return bitwise_and(le(a, b), le(b, a)); }
VIDRIAL_FN Interval ne(Interval a, Interval b) { return bitwise_not(eq(a, b)); }
VIDRIAL_FN Interval where(Interval condition, Interval a, Interval b) {
  return condition.low == 1 ? a : condition.high == 0 ? b : hull(a, b);
}

}  // namespace interval
}  // namespace vidrial::pointwise
