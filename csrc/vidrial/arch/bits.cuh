// Logic on the bits of a word.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

template <class T>
VIDRIAL_FN float unpack(uint32_t word, bool high) {
  if constexpr (cuda::std::is_same_v<T, bfloat16>) {
    return __uint_as_float(high ? word & 0xffff0000u : word << 16);
  } else {
    return __half2float(__ushort_as_half(high ? word >> 16 : word));
  }
}

// To the nearest, and from beyond the largest to that, for a GPU with no such instruction.
VIDRIAL_FN uint32_t round_to_e4m3(float x) {
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), largest_e4m3);
  const uint32_t sign = __float_as_uint(x) >> 24 & 0x80, bits = __float_as_uint(size);
  // The last bit of 2^14 is worth the smallest subnormal.
  if (size < 0x1p-6f) return sign | (__float_as_uint(size + 0x1p14f) & 0xf);
  return sign | (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

VIDRIAL_FN uint32_t round_to_e4m3(float a, float b, float c, float d) {
  return round_to_e4m3(a) | round_to_e4m3(b) << 8 | round_to_e4m3(c) << 16 | round_to_e4m3(d) << 24;
}

// The highest byte of each word, with a's lowest.
VIDRIAL_FN uint32_t top_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return __byte_perm(__byte_perm(a, b, 0x73), __byte_perm(c, d, 0x73), 0x5410);
}

// x plus a multiple, from 0 to 32,767, of one signed byte of a word, in one instruction.
VIDRIAL_FN int add_byte(int x, int multiple, uint32_t word, int index) {
  const int weights = multiple << 16 * (index % 2);
  return index < 2 ? __dp2a_lo(weights, int(word), x) : __dp2a_hi(weights, int(word), x);
}

}  // namespace vidrial::arch
