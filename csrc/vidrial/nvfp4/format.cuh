// NVFP4: a byte holds two e2m1 codes, the first in its low bits, and 16 codes share an e4m3 scale.
#pragma once

#include <cuda_fp8.h>

#include <vidrial/core.cuh>

namespace vidrial::nvfp4 {

using Byte = unsigned char;
inline constexpr int block = 16;

VIDRIAL_FN float2 two_scales(unsigned short bytes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3));
}

template <class T>
inline constexpr int mantissa_bits = is_same_v<T, bfloat16> ? 7 : 10;

// A code's bits, put at the low end of T's exponent, are its value over this, subnormals included.
template <class T>
inline constexpr float code_unit = is_same_v<T, bfloat16> ? 0x1p126f : 0x1p14f;

// From a byte to a register of two T.
template <class T>
VIDRIAL_FN uint32_t two_codes(uint32_t byte) {
  constexpr uint32_t spread = 1 + (1 << 12), both = 1 + (1 << 16), shift = mantissa_bits<T> - 1;
  return (byte * (spread << shift) & 7 * both << shift) | (byte * (spread << 12) & both << 15);
}

}  // namespace vidrial::nvfp4
