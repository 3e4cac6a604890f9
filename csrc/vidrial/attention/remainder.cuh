// What rounding takes from the output, in a byte for each element. The backward measures the
// weights' gradients from out . d_out, and an error in that sum reaches d_q whole, multiplied by
// whatever the keys have in common.
//
// The byte has eight bits of the unrounded float32, from T's last place down. That first bit tells
// whether the output was rounded up or down, even at a tie, and the other seven by how much.
#pragma once

#include <vidrial/core/copy.cuh>

namespace vidrial::attention {

// The bits of a float32 that lie below even the remainder.
template <class T>
inline constexpr int bits_below_remainder = is_same_v<T, bfloat16> ? 9 : 6;

// Of the sums times their rows' factors. It goes 32 columns at a time, which takes few registers.
template <class T, int Vector, class P>
VIDRIAL_FN void store_remainder(GlobalView<int8_t, Vector> to, const Fragment<float, P>& sums,
                                const PerRow<float, P>& factor) {
  using Group = MmaPartition<P::rows, 32>;
  const auto in_top_byte = [&](int value) {
    const float x =
        value < P::values ? __fmul_rn(sums.values[value], factor.values[P::slot_of(value)]) : 0;
    return (__float_as_uint(x) << (24 - bits_below_remainder<T>)) + (1 << 23);
  };
  unroll<ceil_div(P::cols, Group::cols)>([&](int group) {
    Fragment<int8_t, Group> bytes;
    unroll<Group::values / 4>([&](int word) {
      const int first = group * Group::values + 4 * word;
      bytes.words()[word] = arch::top_bytes(in_top_byte(first), in_top_byte(first + 1),
                                            in_top_byte(first + 2), in_top_byte(first + 3));
    });
    store(to.from(0, group * Group::cols), widen(bytes));
  });
}

template <class T, class P>
VIDRIAL_FN Fragment<float, P> with_remainder(const Fragment<T, P>& rounded,
                                             const Fragment<int8_t, P>& remainder) {
  auto x = convert<float>(rounded);
  for_each_element<P>([&](Element e) {
    // Less the rounded values' own last bits, the bytes are signed differences.
    const uint32_t* pairs = rounded.words() + e.value / 4 * 2;
    const uint32_t last_bits = __byte_perm(pairs[0], pairs[1], 0x6420) << 7 & 0x80808080;
    const uint32_t steps = remainder.words()[e.value / 4] ^ last_bits;
    const int bits =
        arch::add_byte(__float_as_int(x[e]), 1 << bits_below_remainder<T>, steps, e.value % 4);
    // What underflows in float16 leaves a byte that means nothing.
    x[e] = is_same_v<T, float16> && x[e] == 0 ? 0 : __int_as_float(bits);
  });
  return x;
}

}  // namespace vidrial::attention
