// From integer scores straight to weights in e4m3, with no exponential.
//
// The bits of an e4m3 are close to 8 log2 of its value, so a weight's byte is a linear function of
// its score. That adds 1.8% of noise to the rounding's 2.6%. A row's largest score in the tile gets
// the byte of 448, so that a tile far below the others does not round to zeros. There the line is
// as far from the curve as it is on average, so weights of many sizes have no bias.
#pragma once

#include <vidrial/attention/fp8/format.cuh>

namespace vidrial::attention {

inline constexpr int hidden_product = -(1 << 30);

// The line must fall to 0 within 2^24 products, so scores that are nearly equal get a coarser unit.
template <class P>
VIDRIAL_FN void limit_scale(Fragment<int, P>& products, PerRow<float, P>& scale) {
  constexpr float least = 0x1p-20f;
  if (!any_lane(scale.values[0] < least || scale.values[1] < least)) [[likely]]
    return;
  for_each_element<P>([&](Element e) { products[e] *= fminf(scale[e] * (1 / least), 1); });
  for_each_row<P>([&](Element row) { scale[row] = arch::maximum(scale[row], least); });
}

// Turns each product into its weight's byte. A product times `scale` is the log2 of a weight.
// Returns the log2 of the true weight that an e4m3 of 1 now stands for.
template <class P>
VIDRIAL_FN PerRow<float, P> weigh(Fragment<int, P>& products, const PerRow<float, P>& scale) {
  constexpr int lowest_product = -(1 << 22), byte_of_448 = 126;
  constexpr float log2_of_448 = 8.80735492f;
  PerRow<int, P> top(lowest_product), shift;
  PerRow<float, P> slope, log2_unit;
  for_each_element<P>([&](Element e) { top[e] = max(top[e], products[e]); });
  for_each_row<P>([&](Element row) {
    unroll<2>([&](int bit) { top[row] = max(top[row], __shfl_xor_sync(~0u, top[row], 1 << bit)); });
    log2_unit[row] =
        top[row] == lowest_product ? -infinity : fmaf(top[row], scale[row], -log2_of_448);
    // With a steeper line, the noise of int8 spans all the bytes anyway.
    slope[row] = fminf(8 * scale[row], 2);
    shift[row] = int(byte_of_448 * arch::approximate_reciprocal(slope[row])) - top[row];
  });
  // An int under 2^24 has the bits of itself times 2^-149, so one saturating multiplication
  // converts, scales and rounds it. A negative one is a NaN or a negative float, and gives 0.
  for_each_element<P>([&](Element e) {
    products[e] = __float_as_int(__saturatef(__int_as_float(products[e] + shift[e]) * slope[e]));
  });
  return log2_unit;
}

// With its keys in the order of KeyAt.
template <class P>
VIDRIAL_FN auto as_e4m3_operand(const Fragment<int, P>& bytes) {
  OperandFragment<float8_e4m3, P::cols> weights;
  unroll<P::values / 4>([&](int word) {
    const int* own = bytes.values + word / 2 * 8 + word % 2 * 2;
    weights.words()[word] = arch::pack_bytes(own[0], own[1], own[4], own[5]);
  });
  return weights;
}

}  // namespace vidrial::attention
