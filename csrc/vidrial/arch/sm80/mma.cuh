// The synchronous matrix product: a warp computes D (16 x 8) += A (16 x 16) B (16 x 8).
// Floats have half the depth, and count as TF32: their low 13 bits are ignored.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

template <class T>
VIDRIAL_FN void mma(float* d, const uint32_t* a, const uint32_t* b) {
#define VIDRIAL_MMA(depth, type)                                         \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type      \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (cuda::std::is_same_v<T, bfloat16>) VIDRIAL_MMA("16", "bf16");
  else if constexpr (cuda::std::is_same_v<T, float16>) VIDRIAL_MMA("16", "f16");
  else VIDRIAL_MMA("8", "tf32");
#undef VIDRIAL_MMA
}

}  // namespace vidrial::arch
