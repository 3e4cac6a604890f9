// setmaxnreg, and stmatrix, which takes its addresses as ldmatrix does.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

template <int Registers>
VIDRIAL_FN void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
VIDRIAL_FN void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

VIDRIAL_FN void store_matrices(uint32_t row_address, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace vidrial::arch
