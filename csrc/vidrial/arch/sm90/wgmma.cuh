// Hopper's asynchronous matrix product: a warpgroup computes D (64 x N) += A (64 x 16) B (16 x N).
// The depth is 32 bytes: 32 of 8 bits, or 8 floats, which count as TF32. Both must be K-major.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

// Orders earlier register writes before the products that follow.
VIDRIAL_FN void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
VIDRIAL_FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
VIDRIAL_FN void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

template <class T>
struct WgmmaTypes;
template <>
struct WgmmaTypes<bfloat16> {
  static constexpr char text[] = "16.f32.bf16.bf16";
};
template <>
struct WgmmaTypes<float16> {
  static constexpr char text[] = "16.f32.f16.f16";
};
template <>
struct WgmmaTypes<float> {
  static constexpr char text[] = "8.f32.tf32.tf32";
};
template <>
struct WgmmaTypes<float8_e4m3> {
  static constexpr char text[] = "32.f32.e4m3.e4m3";
};
template <>
struct WgmmaTypes<int8_t> {
  static constexpr char text[] = "32.s32.s8.s8";
};

// One of the last operands, which only the 16-bit types have.
template <class T, bool Transposed>
struct WgmmaTranspose {
  static constexpr char text[] = {sizeof(T) == 2 ? ',' : ' ',
                                  sizeof(T) == 2 ? '0' + Transposed : ' ', 0};
};

// Defined for N = 8, 16, ..., 256. An operand is "transposed" when K is not its contiguous mode.
template <int N>
struct Wgmma;
// The same of int8 into int32, for N = 64, 128, 192 and 256.
template <int N>
struct IntegerWgmma;

// Inline PTX has no variadic operands, so the register list of each N is spelled out.
// clang-format off
#define VIDRIAL_ACC_8(first, next) first(0) next(1) next(2) next(3)
#define VIDRIAL_ACC_16(f, n) VIDRIAL_ACC_8(f, n) n(4) n(5) n(6) n(7)
#define VIDRIAL_ACC_24(f, n) VIDRIAL_ACC_16(f, n) n(8) n(9) n(10) n(11)
#define VIDRIAL_ACC_32(f, n) VIDRIAL_ACC_24(f, n) n(12) n(13) n(14) n(15)
#define VIDRIAL_ACC_40(f, n) VIDRIAL_ACC_32(f, n) n(16) n(17) n(18) n(19)
#define VIDRIAL_ACC_48(f, n) VIDRIAL_ACC_40(f, n) n(20) n(21) n(22) n(23)
#define VIDRIAL_ACC_56(f, n) VIDRIAL_ACC_48(f, n) n(24) n(25) n(26) n(27)
#define VIDRIAL_ACC_64(f, n) VIDRIAL_ACC_56(f, n) n(28) n(29) n(30) n(31)
#define VIDRIAL_ACC_72(f, n) VIDRIAL_ACC_64(f, n) n(32) n(33) n(34) n(35)
#define VIDRIAL_ACC_80(f, n) VIDRIAL_ACC_72(f, n) n(36) n(37) n(38) n(39)
#define VIDRIAL_ACC_88(f, n) VIDRIAL_ACC_80(f, n) n(40) n(41) n(42) n(43)
#define VIDRIAL_ACC_96(f, n) VIDRIAL_ACC_88(f, n) n(44) n(45) n(46) n(47)
#define VIDRIAL_ACC_104(f, n) VIDRIAL_ACC_96(f, n) n(48) n(49) n(50) n(51)
#define VIDRIAL_ACC_112(f, n) VIDRIAL_ACC_104(f, n) n(52) n(53) n(54) n(55)
#define VIDRIAL_ACC_120(f, n) VIDRIAL_ACC_112(f, n) n(56) n(57) n(58) n(59)
#define VIDRIAL_ACC_128(f, n) VIDRIAL_ACC_120(f, n) n(60) n(61) n(62) n(63)
#define VIDRIAL_ACC_136(f, n) VIDRIAL_ACC_128(f, n) n(64) n(65) n(66) n(67)
#define VIDRIAL_ACC_144(f, n) VIDRIAL_ACC_136(f, n) n(68) n(69) n(70) n(71)
#define VIDRIAL_ACC_152(f, n) VIDRIAL_ACC_144(f, n) n(72) n(73) n(74) n(75)
#define VIDRIAL_ACC_160(f, n) VIDRIAL_ACC_152(f, n) n(76) n(77) n(78) n(79)
#define VIDRIAL_ACC_168(f, n) VIDRIAL_ACC_160(f, n) n(80) n(81) n(82) n(83)
#define VIDRIAL_ACC_176(f, n) VIDRIAL_ACC_168(f, n) n(84) n(85) n(86) n(87)
#define VIDRIAL_ACC_184(f, n) VIDRIAL_ACC_176(f, n) n(88) n(89) n(90) n(91)
#define VIDRIAL_ACC_192(f, n) VIDRIAL_ACC_184(f, n) n(92) n(93) n(94) n(95)
#define VIDRIAL_ACC_200(f, n) VIDRIAL_ACC_192(f, n) n(96) n(97) n(98) n(99)
#define VIDRIAL_ACC_208(f, n) VIDRIAL_ACC_200(f, n) n(100) n(101) n(102) n(103)
#define VIDRIAL_ACC_216(f, n) VIDRIAL_ACC_208(f, n) n(104) n(105) n(106) n(107)
#define VIDRIAL_ACC_224(f, n) VIDRIAL_ACC_216(f, n) n(108) n(109) n(110) n(111)
#define VIDRIAL_ACC_232(f, n) VIDRIAL_ACC_224(f, n) n(112) n(113) n(114) n(115)
#define VIDRIAL_ACC_240(f, n) VIDRIAL_ACC_232(f, n) n(116) n(117) n(118) n(119)
#define VIDRIAL_ACC_248(f, n) VIDRIAL_ACC_240(f, n) n(120) n(121) n(122) n(123)
#define VIDRIAL_ACC_256(f, n) VIDRIAL_ACC_248(f, n) n(124) n(125) n(126) n(127)

#define VIDRIAL_FIRST_NAME(i) "%" #i
#define VIDRIAL_NEXT_NAME(i) ", %" #i
#define VIDRIAL_FIRST_OPERAND(i) "+f"(d[i])
#define VIDRIAL_NEXT_OPERAND(i) , "+f"(d[i])
#define VIDRIAL_WGMMA_HEAD(N, types, accumulate)                                                   \
  "{ .reg .pred p; setp.ne.b32 p, %" #accumulate ", 0;"                                            \
  " wgmma.mma_async.sync.aligned.m64n" #N "k%" #types                                              \
  " {" VIDRIAL_ACC_##N(VIDRIAL_FIRST_NAME, VIDRIAL_NEXT_NAME) "}, "

// The arguments after N are the numbers of the operands that follow the accumulator.
#define VIDRIAL_WGMMA(N, TYPES, ACCUMULATE, B, TRANSPOSE_B, A0, A1, A2, A3)                        \
  template <>                                                                                      \
  struct Wgmma<N> {                                                                                \
    template <class T, bool TransposeA, bool TransposeB>                                           \
    static VIDRIAL_FN void from_shared(float* d, uint64_t a, uint64_t b, bool accumulate) {        \
      asm volatile(VIDRIAL_WGMMA_HEAD(N, TYPES, ACCUMULATE)                                        \
                   "%" #A0 ", %" #B ", p, 1, 1%" #A1 "%" #TRANSPOSE_B "; }"                        \
                   : VIDRIAL_ACC_##N(VIDRIAL_FIRST_OPERAND, VIDRIAL_NEXT_OPERAND)                  \
                   : "C"(WgmmaTypes<T>::text), "r"(int(accumulate)), "l"(b),                       \
                     "C"(WgmmaTranspose<T, TransposeB>::text), "l"(a),                             \
                     "C"(WgmmaTranspose<T, TransposeA>::text));                                    \
    }                                                                                              \
    template <class T, bool TransposeB>                                                            \
    static VIDRIAL_FN void from_registers(float* d, const uint32_t* a, uint64_t b,                 \
                                          bool accumulate) {                                       \
      asm volatile(VIDRIAL_WGMMA_HEAD(N, TYPES, ACCUMULATE)                                        \
                   "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1%" #TRANSPOSE_B      \
                   "; }"                                                                           \
                   : VIDRIAL_ACC_##N(VIDRIAL_FIRST_OPERAND, VIDRIAL_NEXT_OPERAND)                  \
                   : "C"(WgmmaTypes<T>::text), "r"(int(accumulate)), "l"(b),                       \
                     "C"(WgmmaTranspose<T, TransposeB>::text),                                     \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                  \
    }                                                                                              \
  };

VIDRIAL_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
VIDRIAL_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
VIDRIAL_WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19)
VIDRIAL_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
VIDRIAL_WGMMA(40, 20, 21, 22, 23, 24, 25, 26, 27)
VIDRIAL_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
VIDRIAL_WGMMA(56, 28, 29, 30, 31, 32, 33, 34, 35)
VIDRIAL_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
VIDRIAL_WGMMA(72, 36, 37, 38, 39, 40, 41, 42, 43)
VIDRIAL_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
VIDRIAL_WGMMA(88, 44, 45, 46, 47, 48, 49, 50, 51)
VIDRIAL_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
VIDRIAL_WGMMA(104, 52, 53, 54, 55, 56, 57, 58, 59)
VIDRIAL_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
VIDRIAL_WGMMA(120, 60, 61, 62, 63, 64, 65, 66, 67)
VIDRIAL_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
VIDRIAL_WGMMA(136, 68, 69, 70, 71, 72, 73, 74, 75)
VIDRIAL_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
VIDRIAL_WGMMA(152, 76, 77, 78, 79, 80, 81, 82, 83)
VIDRIAL_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
VIDRIAL_WGMMA(168, 84, 85, 86, 87, 88, 89, 90, 91)
VIDRIAL_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
VIDRIAL_WGMMA(184, 92, 93, 94, 95, 96, 97, 98, 99)
VIDRIAL_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
VIDRIAL_WGMMA(200, 100, 101, 102, 103, 104, 105, 106, 107)
VIDRIAL_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
VIDRIAL_WGMMA(216, 108, 109, 110, 111, 112, 113, 114, 115)
VIDRIAL_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
VIDRIAL_WGMMA(232, 116, 117, 118, 119, 120, 121, 122, 123)
VIDRIAL_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
VIDRIAL_WGMMA(248, 124, 125, 126, 127, 128, 129, 130, 131)
VIDRIAL_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)

#define VIDRIAL_FIRST_INTEGER(i) "+r"(d[i])
#define VIDRIAL_NEXT_INTEGER(i) , "+r"(d[i])
#define VIDRIAL_INTEGER_WGMMA(N, TYPES, ACCUMULATE, B, A0, A1, A2, A3)                             \
  template <>                                                                                      \
  struct IntegerWgmma<N> {                                                                         \
    template <class T, bool, bool>                                                                 \
    static VIDRIAL_FN void from_shared(int* d, uint64_t a, uint64_t b, bool accumulate) {          \
      asm volatile(VIDRIAL_WGMMA_HEAD(N, TYPES, ACCUMULATE) "%" #A0 ", %" #B ", p; }"              \
                   : VIDRIAL_ACC_##N(VIDRIAL_FIRST_INTEGER, VIDRIAL_NEXT_INTEGER)                  \
                   : "C"(WgmmaTypes<T>::text), "r"(int(accumulate)), "l"(b), "l"(a));              \
    }                                                                                              \
    template <class T, bool>                                                                       \
    static VIDRIAL_FN void from_registers(int* d, const uint32_t* a, uint64_t b, bool accumulate) {\
      asm volatile(VIDRIAL_WGMMA_HEAD(N, TYPES, ACCUMULATE)                                        \
                   "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p; }"                       \
                   : VIDRIAL_ACC_##N(VIDRIAL_FIRST_INTEGER, VIDRIAL_NEXT_INTEGER)                  \
                   : "C"(WgmmaTypes<T>::text), "r"(int(accumulate)), "l"(b),                       \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                  \
    }                                                                                              \
  };

VIDRIAL_INTEGER_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
VIDRIAL_INTEGER_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
VIDRIAL_INTEGER_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
VIDRIAL_INTEGER_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace vidrial::arch
