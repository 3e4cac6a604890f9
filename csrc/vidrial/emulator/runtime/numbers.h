// The 8- and 16-bit floats, and TF32.
#pragma once

#include <vidrial/emulator/instructions.h>

#include <bit>
#include <cmath>

namespace vidrial::emulator {

inline float widen(Element element, uint16_t bits) {
  if (element == Element::bfloat16) return std::bit_cast<float>(uint32_t(bits) << 16);
  // In a float's place for them, the bits are off by a power of two, subnormal or not.
  const uint32_t moved = (bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(moved | 0x7f800000);
  return std::bit_cast<float>(moved) * 0x1p112f;
}

// To the nearest, and a tie to the even one.
inline uint16_t narrow(Element element, float x) {
  if (std::isnan(x)) return 0x7fff;
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  if (element == Element::bfloat16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
  if (std::abs(x) >= 65520) return sign | 0x7c00;
  if (std::abs(x) < 0x1p-14f) return sign | int(std::nearbyint(std::abs(x) * 0x1p24f));
  return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

inline float e4m3_of(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  return widen(Element::float16, (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

inline bool is_byte(Element element) {
  return element == Element::e4m3 || element == Element::int8;
}

inline float widen_byte(Element element, uint8_t bits) {
  return element == Element::e4m3 ? e4m3_of(bits) : int8_t(bits);
}

inline float tf32_of(uint32_t bits) { return std::bit_cast<float>(bits & ~0x1fffu); }

inline float toward_zero(double x) {
  const float nearest = x;
  const bool is_beyond = std::isfinite(nearest) && std::abs(nearest) > std::abs(x);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - is_beyond);
}

uint32_t round_to(Element element, float low, float high) {
  return narrow(element, low) | uint32_t(narrow(element, high)) << 16;
}

uint32_t widen_pair(uint16_t e4m3) {
  return round_to(Element::float16, e4m3_of(e4m3), e4m3_of(e4m3 >> 8));
}

}  // namespace vidrial::emulator
