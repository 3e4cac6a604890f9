// Stores of 8 and 16 bytes to global memory. The compiler splits such a store into words, and in a
// large kernel it may fail to join them again.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

// The condition is inside, or each store would get a branch of its own.
VIDRIAL_FN void store_words_if(bool condition, void* to, const uint32_t (&words)[2]) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
                   int(condition)),
               "l"(to), "r"(words[0]), "r"(words[1])
               : "memory");
}

VIDRIAL_FN void store_words_if(bool condition, void* to, const uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int(condition)),
      "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace vidrial::arch
