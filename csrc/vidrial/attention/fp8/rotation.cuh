// How rows of queries and of keys become int8. Both must go the same way, for it reorders channels.
#pragma once

#include <vidrial/attention/fp8/format.cuh>

namespace vidrial::attention {

// Each P below is a WidePartition.

// Calls f(element, its channel's number), from one row of `smoothing`.
template <class P>
VIDRIAL_FN void for_each_channel(const float* smoothing, Smoothing which, auto&& f) {
  Fragment<float, RowMajorPartition<1, channels, 1, 4, 8>> own;
  load(own, GlobalView<const float, 4>{smoothing + which * channels, 1, channels, 0, 1});
  for_each_element<P>([&](Element e) { f(e, own.values[e.value / 16 * 8 + e.value % 8]); });
}

// Multiplies each row by a Hadamard matrix, which spreads an outlier over all the channels. The
// tensor cores apply its factor of 8, which spans a quad's lanes, and additions that of 16.
template <class P>
VIDRIAL_FN void rotate_rows(Fragment<float, P>& x) {
  const auto sign = [](int k) {
    return __float_as_uint(__popc(k & lane_index() / 4) % 2 ? -1 : 1);
  };
  const uint32_t b[] = {sign(lane_index() % 4), sign(lane_index() % 4 + 4)};
  unroll<channels / 8>([&](int step) {
    float* own = x.values + step / 4 * 16 + step % 4 * 2;  // the other row's are eight further on
    const auto bits = [&](int i) { return __float_as_uint(own[i]); };
    const uint32_t a[] = {bits(0), bits(8), bits(1), bits(9)};
    float sums[4] = {};
    arch::mma<float>(sums, a, b);
    own[0] = sums[0], own[1] = sums[1], own[8] = sums[2], own[9] = sums[3];
  });
  unroll<4>([&](int stage) {
    const int bit = (stage < 2 ? 2 : 4) << stage;
    unroll<P::values>([&](int i) {
      if (i & bit) return;
      const float low = x.values[i], high = x.values[i | bit];
      x.values[i] = low + high, x.values[i | bit] = low - high;
    });
  });
}

// Of sizes.
struct MaxOrNaN {
  static constexpr float identity = 0;
  VIDRIAL_FN float operator()(float a, float b) const { return arch::maximum(a, fabsf(b)); }
};

// No int8 is NaN, so the scale must be, if anything is not finite.
VIDRIAL_FN float scale_for(float largest, float limit) {
  return largest < infinity ? fmaxf(largest * (1 / limit), 1e-37f) : not_a_number;
}

// Two runs of eight make one of 16 bytes.
template <class P>
VIDRIAL_FN auto to_int8(const Fragment<float, P>& x, PerRow<float, P> scale) {
  for_each_row<P>([&](Element row) { scale[row] = arch::approximate_reciprocal(scale[row]); });
  Fragment<int8_t, MmaPartition<P::rows, channels, 16>> bytes;
  unroll<P::values / 4>([&](int word) {
    // The sum's last bit is worth 1, so its low byte is the rounded product.
    const auto at = [&](int i) {
      const int value = Layout<Ints<2, 2, 2, 2>, Ints<4, 16, 8, 32>>{}(word) + i;
      return __float_as_uint(fmaf(x.values[value], scale.values[P::slot_of(value)], 0x1.8p23f));
    };
    bytes.words()[word] =
        __byte_perm(__byte_perm(at(0), at(1), 0x40), __byte_perm(at(2), at(3), 0x40), 0x5410);
  });
  return bytes;
}

}  // namespace vidrial::attention
