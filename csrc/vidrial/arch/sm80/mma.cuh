// The synchronous matrix product: a warp computes D (16 x 8) += A (16 x 16) B (16 x 8).
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

template <class T>
VIDRIAL_FN void mma(float* d, const uint32_t* a, const uint32_t* b) {
#define VIDRIAL_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (cuda::std::is_same_v<T, bfloat16>) VIDRIAL_MMA("bf16");
  else VIDRIAL_MMA("f16");
#undef VIDRIAL_MMA
}

}  // namespace vidrial::arch
