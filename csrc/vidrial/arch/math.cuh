// Number types and the special-function unit.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <vidrial/arch/thread.cuh>

namespace vidrial {

using bfloat16 = __nv_bfloat16;
using float16 = __half;

inline constexpr float infinity = cuda::std::numeric_limits<float>::infinity();

// One instruction. Results under 2^-126 become zero.
VIDRIAL_FN float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

namespace arch {

// Rounds two floats into one register of 16-bit values.
template <class T>
VIDRIAL_FN uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (cuda::std::is_same_v<T, bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    static_assert(cuda::std::is_same_v<T, float16>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

}  // namespace arch
}  // namespace vidrial
