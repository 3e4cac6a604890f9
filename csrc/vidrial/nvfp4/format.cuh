// NVFP4: a byte holds two e2m1 codes, the first in its low bits, and 16 codes share an e4m3 scale.
#pragma once

#include <cuda_fp8.h>

#include <vidrial/core.cuh>

namespace vidrial::nvfp4 {

using Byte = unsigned char;
inline constexpr int block = 16;

// What multiplies a product's float32 sums.
struct GlobalScales {
  using Scales = Global<const float, 1>;
  const Scales& first;   // by expert
  const Scales& second;  // of a dual product's second weight, and else the first again
  const Scales& rows;    // of NVFP4 activations, or None

  static VIDRIAL_FN GlobalScales assemble(const Scales& first, const Scales& second,
                                          const Scales& rows) {
    return {first, second, rows};
  }
  VIDRIAL_FN float2 of_weights(int expert) const {
    return {first.row()[{0, expert}], second.row()[{0, expert}]};
  }
  // Past the last row it repeats that one's.
  VIDRIAL_FN float of_row(int row) const { return rows.row()[{0, min(row, rows.size(0) - 1)}]; }
};

VIDRIAL_FN float2 two_scales(unsigned short bytes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3));
}

template <class T>
inline constexpr int mantissa_bits = is_same_v<T, bfloat16> ? 7 : 10;

// A code's bits, put at the low end of T's exponent, are its value over this, subnormals included.
template <class T>
inline constexpr float code_unit = is_same_v<T, bfloat16> ? 0x1p126f : 0x1p14f;

inline constexpr uint32_t both_halves = 0x10001;

// From a byte to a register of two T.
template <class T>
VIDRIAL_FN uint32_t neighbouring_codes(uint32_t byte) {
  constexpr uint32_t spread = 1 + (1 << 12), shift = mantissa_bits<T> - 1;
  return (byte * (spread << shift) & 7 * both_halves << shift) |
         (byte * (spread << 12) & both_halves << 15);
}

// Codes i and i + 4 of a word of eight. T has a gap between a code's sign and its other bits. One
// shift opens that for two codes of each half at once, so two calls share it.
template <class T>
VIDRIAL_FN uint32_t codes_four_apart(uint32_t word, int i) {
  constexpr int shift = mantissa_bits<T> - 1, gap = 12 - shift, partner = gap > 4 ? 1 : 2;
  constexpr uint32_t low_sizes = (7 + (7 << 4 * partner)) * both_halves;
  constexpr uint32_t high_signs = (0x8000 + (0x8000 >> 4 * partner)) * both_halves;
  const uint32_t placed = i == 0 || i == partner
                              ? arch::select_bits(low_sizes, word, word << gap) << (shift - 4 * i)
                              : arch::select_bits(high_signs, word, word >> gap) << (12 - 4 * i);
  return placed & (0x8000 + (7 << shift)) * both_halves;
}

}  // namespace vidrial::nvfp4
