// To and from e4m3: by an instruction where `Arch` has one, and else by arithmetic on the bits.
#pragma once

#include <vidrial/arch/bits.cuh>
#include <vidrial/arch/sm80/math.cuh>

namespace vidrial::arch {

// Rounds four floats into one register. A size past 448 becomes 448.
VIDRIAL_FN uint32_t pack_e4m3(float a, float b, float c, float d) {
  if constexpr (Arch::has_fp8_conversion) {
    uint32_t word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
  } else {
    return round_to_e4m3(a, b, c, d);
  }
}

// Two of a register's four as a register of float16, which holds each exactly.
VIDRIAL_FN uint32_t widen_e4m3(uint32_t word, bool high) {
  if constexpr (Arch::has_fp8_conversion) {
    unsigned short pairs[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pairs[high]));
  } else {
    // Each byte is extended by its sign, so that one shift puts both sign and size in place.
    constexpr uint32_t times_256 = 0x5c005c00;
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(high ? 0xb3a2 : 0x9180));
    word = word << 7 & 0xbf80bf80;
    word = select_bits(0x40004000, word + 0x00800080, word);  // only a NaN carries so far
    asm("mul.f16x2 %0, %0, %1;" : "+r"(word) : "r"(times_256));
  }
  return word;
}

}  // namespace vidrial::arch
