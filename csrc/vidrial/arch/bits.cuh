// Logic on the bits of a word.
#pragma once

#include <vidrial/arch/thread.cuh>

namespace vidrial::arch {

// One instruction, which the compiler cannot take apart again to fold in a later mask.
VIDRIAL_FN uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(elsewhere));
  return bits;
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
