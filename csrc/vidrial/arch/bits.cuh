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

}  // namespace vidrial::arch
