// The special-function unit, and arithmetic on whole registers.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial {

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

// Unlike fminf and fmaxf, these pass a NaN on.
VIDRIAL_FN float minimum(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

VIDRIAL_FN float maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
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

// Of four numbers, each clamped to [0, 255], in two instructions.
VIDRIAL_FN uint32_t pack_bytes(int a, int b, int c, int d) {
  uint32_t word;
  asm("{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
      " cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
      : "=r"(word)
      : "r"(a), "r"(b), "r"(c), "r"(d));
  return word;
}

// One half of a register in both. It is free as an operand of multiply_pairs.
VIDRIAL_FN uint32_t repeat_half(uint32_t word, bool high) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[high]));
  return word;
}

// One instruction, which the compiler cannot take apart again to fold in a later mask.
VIDRIAL_FN uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(elsewhere));
  return bits;
}

// The same value, whose making the compiler can no longer merge with what follows.
template <class T>
VIDRIAL_FN T opaque(T x) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(x));
  else asm("" : "+r"(x));
  return x;
}

VIDRIAL_FN uint64_t join_words(uint32_t low, uint32_t high) {
  uint64_t bits;
  asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low), "r"(high));
  return bits;
}

}  // namespace arch
}  // namespace vidrial
