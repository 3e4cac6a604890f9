// A warp moves four 8 x 8 matrices of 16-bit values between shared memory and registers.
// Lane l gives the address of row l % 8 of matrix l / 8.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

VIDRIAL_FN void load_matrices(uint32_t* words, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

VIDRIAL_FN void load_matrices_transposed(uint32_t* words, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

// The first two alone.
template <bool Transposed>
VIDRIAL_FN void load_two_matrices(uint32_t* words, uint32_t row_address) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(row_address)
                 : "memory");
  }
}

}  // namespace vidrial::arch
