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

template <class T>
inline constexpr bool is_half =
    cuda::std::is_same_v<T, bfloat16> || cuda::std::is_same_v<T, float16>;

inline constexpr float infinity = cuda::std::numeric_limits<float>::infinity();
inline constexpr float not_a_number = cuda::std::numeric_limits<float>::quiet_NaN();

// One instruction. Results under 2^-126 become zero.
VIDRIAL_FN float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

namespace arch {

VIDRIAL_FN float approximate_sqrt(float x) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

VIDRIAL_FN float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

VIDRIAL_FN float approximate_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Adds to two neighbours in global memory, each atomically.
VIDRIAL_FN void add_pair(float* to, float first, float second) {
  if constexpr (hopper) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second)
                 : "memory");
  } else {
    atomicAdd(to, first), atomicAdd(to + 1, second);
  }
}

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

template <class T>
VIDRIAL_FN float unpack(uint32_t word, bool high) {
  if constexpr (cuda::std::is_same_v<T, bfloat16>) {
    return __uint_as_float(high ? word & 0xffff0000u : word << 16);
  } else {
    return __half2float(__ushort_as_half(high ? word >> 16 : word));
  }
}

// Of two registers of bfloat16.
VIDRIAL_FN uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (hopper) {
    asm("mul.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    constexpr uint32_t minus_zeros = 0x80008000;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(minus_zeros));
  }
  return product;
}

// One half of a register in both. It is free as an operand of multiply_pairs.
VIDRIAL_FN uint32_t repeat_half(uint32_t word, bool high) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[high]));
  return word;
}

}  // namespace arch
}  // namespace vidrial
