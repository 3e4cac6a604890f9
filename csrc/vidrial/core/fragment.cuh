// Fragments: one thread's share of a tile, in registers.
#pragma once

#include <vidrial/core/partition.cuh>

namespace vidrial {

// Names one of a thread's values. It indexes every fragment and PerRow of the same partition.
struct Element {
  int value, slot;
};

template <class T, class P>
struct Fragment {
  using Partition = P;
  // Touching half a word makes the compiler unpack it, right behind its load. That doubles the
  // registers and waits for the load, so `fill` and `convert` work on pairs.
  static constexpr bool paired = sizeof(T) == 2 && P::values % 2 == 0;
  alignas(uint32_t) alignas(T) T values[P::values];

  VIDRIAL_FN T& operator[](Element e) { return values[e.value]; }
  VIDRIAL_FN const T& operator[](Element e) const { return values[e.value]; }
  VIDRIAL_FN uint32_t* words() { return reinterpret_cast<uint32_t*>(values); }
  VIDRIAL_FN const uint32_t* words() const { return reinterpret_cast<const uint32_t*>(values); }
};

// One value for each row in which this thread holds elements.
template <class T, int Slots>
struct RowValues {
  T values[Slots];

  RowValues() = default;
  VIDRIAL_FN explicit RowValues(T value) {
    unroll<Slots>([&](int slot) { values[slot] = value; });
  }
  VIDRIAL_FN T& operator[](Element e) { return values[e.slot]; }
  VIDRIAL_FN const T& operator[](Element e) const { return values[e.slot]; }
};

template <class T, class P>
using PerRow = RowValues<T, P::slots>;

template <class P, class F>
VIDRIAL_FN void for_each_element(F&& f) {
  static_assert(requires { P::slots; }, "for_each_element<P> takes a partition, not a fragment");
  unroll<P::values>([&](int value) { f(Element{value, P::slot_of(value)}); });
}

namespace detail {

template <class P>
struct FirstValues {
  int of_slot[P::slots];
  constexpr FirstValues() : of_slot() {
    for (int value = P::values - 1; value >= 0; --value) of_slot[P::slot_of(value)] = value;
  }
};

}  // namespace detail

// Visits this thread's first element in each of its rows.
template <class P, class F>
VIDRIAL_FN void for_each_row(F&& f) {
  constexpr detail::FirstValues<P> first;
#pragma unroll
  for (int slot = 0; slot < P::slots; ++slot) f(Element{first.of_slot[slot], slot});
}

template <class P>
VIDRIAL_FN Place place_of(Element e) {
  return {P::origin().row + P::offset(e.value).row, P::origin().col + P::offset(e.value).col};
}

template <class T, class P>
VIDRIAL_FN void fill(Fragment<T, P>& x, cuda::std::type_identity_t<T> value) {
  if constexpr (Fragment<T, P>::paired) {
    unsigned short bits;
    memcpy(&bits, &value, sizeof(bits));
    unroll<P::values / 2>([&](int i) { x.words()[i] = bits * 0x10001u; });
  } else if constexpr ((is_same_v<T, int8_t> || is_fp8<T>) && P::values % 4 == 0) {
    unroll<P::values / 4>([&](int i) { x.words()[i] = (int(value) & 0xff) * 0x1010101u; });
  } else {
    for_each_element<P>([&](Element e) { x[e] = value; });
  }
}

template <class To, class From, class P>
VIDRIAL_FN Fragment<To, P> convert(const Fragment<From, P>& x) {
  Fragment<To, P> y;
  if constexpr (is_same_v<To, From>) {
    y = x;
  } else if constexpr (is_fp8<To>) {
    static_assert(P::values % 4 == 0, "convert makes e4m3 four at a time");
    const auto wide = convert<float>(x);
    unroll<P::values / 4>([&](int i) {
      const float* four = wide.values + 4 * i;
      y.words()[i] = arch::pack_e4m3(four[0], four[1], four[2], four[3]);
    });
  } else if constexpr (is_fp8<From> && is_same_v<To, float16>) {
    static_assert(P::values % 4 == 0, "convert reads e4m3 four at a time");
    unroll<P::values / 2>([&](int i) { y.words()[i] = arch::widen_e4m3(x.words()[i / 2], i % 2); });
  } else if constexpr (is_fp8<From>) {
    y = convert<To>(convert<float>(convert<float16>(x)));
  } else if constexpr (is_same_v<From, float> && is_half<To> && Fragment<To, P>::paired) {
    unroll<P::values / 2>(
        [&](int i) { y.words()[i] = arch::pack<To>(x.values[2 * i], x.values[2 * i + 1]); });
  } else if constexpr (is_same_v<To, float> && is_half<From> && Fragment<From, P>::paired) {
    unroll<P::values>([&](int i) { y.values[i] = arch::unpack<From>(x.words()[i / 2], i % 2); });
  } else {
    for_each_element<P>([&](Element e) { y[e] = static_cast<To>(x[e]); });
  }
  return y;
}

template <class P>
VIDRIAL_FN void scale_rows(Fragment<float, P>& x, const PerRow<float, P>& factor) {
  for_each_element<P>([&](Element e) { x[e] *= factor[e]; });
}

// Kahan's summation: `part` keeps what the sums have rounded away, for the next terms to join. Of
// an infinite sum that would be NaN.
template <class P>
VIDRIAL_FN void add_compensated(Fragment<float, P>& sums, Fragment<float, P>& part) {
  for_each_element<P>([&](Element e) {
    const float before = sums[e];
    sums[e] += part[e];
    part[e] = fmaxf(before - sums[e] + part[e], -0x1p127f);
  });
}

// Replaces each row's elements from column end_of(row) on.
template <class T, class P, class F>
VIDRIAL_FN void fill_from_column(Fragment<T, P>& x, cuda::std::type_identity_t<T> filler,
                                 F&& end_of) {
  // Relative to the thread's origin, each element costs one comparison with a constant.
  PerRow<int, P> end;
  for_each_row<P>([&](Element e) { end[e] = end_of(place_of<P>(e).row) - P::origin().col; });
  for_each_element<P>([&](Element e) { x[e] = P::offset(e.value).col < end[e] ? x[e] : filler; });
}

// Replaces each row's elements before column begin_of(row).
template <class T, class P, class F>
VIDRIAL_FN void fill_to_column(Fragment<T, P>& x, cuda::std::type_identity_t<T> filler,
                               F&& begin_of) {
  PerRow<int, P> begin;
  for_each_row<P>([&](Element e) { begin[e] = begin_of(place_of<P>(e).row) - P::origin().col; });
  for_each_element<P>([&](Element e) { x[e] = P::offset(e.value).col < begin[e] ? filler : x[e]; });
}

// Keeps the compiler from moving work on the fragment across this point.
template <class T, class P>
VIDRIAL_FN void pin(Fragment<T, P>& x) {
  if constexpr (is_same_v<T, float> || is_same_v<T, int>) {
    for_each_element<P>([&](Element e) { arch::pin(x[e]); });
  } else {
    unroll<sizeof(x.values) / 4>([&](int i) { arch::pin(x.words()[i]); });
  }
}

}  // namespace vidrial
