// CUDA C++'s keywords and built-in functions, for the host's compiler.
#pragma once

#include <vidrial/emulator/instructions.h>

#include <bit>
#include <type_traits>

// The runtime treats a kernel's thread-local segment as the shared memory of the running block.
#undef __shared__
#define __shared__ thread_local
// Only entry.h calls a kernel, so the GPU's entry point need not be compiled.
#undef __global__
#define __global__ inline
#define __launch_bounds__(...)

inline constexpr int warpSize = 32;

namespace vidrial::emulator {

template <class T>
T shuffle_value(Shuffle kind, uint32_t mask, T value, int operand, int width) {
  uint64_t bits = 0;
  static_assert(sizeof(value) <= sizeof(bits));
  memcpy(&bits, &value, sizeof(value));
  bits = shuffle(kind, mask, bits, operand, width);
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// Unchecked within, for a check may let another thread run between the read and the write.
template <class T, class F>
[[gnu::no_sanitize_address]] T atomically(T* at, F update) {
  check_atomic(at, sizeof(T), std::is_integral_v<T>);
  const T old = *at;
  *at = update(old);
  return old;
}

}  // namespace vidrial::emulator

// clang-format off
[[noreturn]] inline void __trap() { vidrial::emulator::trap(); }
inline void __nanosleep(unsigned) { vidrial::emulator::yield_to_blocks(); }
inline void __threadfence() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline size_t __cvta_generic_to_shared(const void* p) { return vidrial::emulator::shared_offset(p); }
inline void* __cvta_shared_to_generic(size_t at) { return vidrial::emulator::shared_pointer(at); }

inline int __syncthreads_count(int x) { return vidrial::emulator::named_barrier(0, 0, true, x); }
inline int __syncthreads_or(int x) { return __syncthreads_count(x) > 0; }
inline int __syncthreads_and(int x) { return __syncthreads_count(!x) == 0; }
inline void __syncthreads() { __syncthreads_count(0); }
inline void __syncwarp(unsigned mask = ~0u) { vidrial::emulator::sync_warp(mask); }

#define VIDRIAL_SHUFFLE(name, kind)                                                          \
  template <class T>                                                                         \
  auto name(unsigned mask, T x, int operand, int width = warpSize) {                         \
    using namespace vidrial::emulator;                                                       \
    if constexpr (std::is_integral_v<T>) return shuffle_value(kind, mask, +x, operand, width); \
    else return shuffle_value(kind, mask, x, operand, width);                                \
  }
VIDRIAL_SHUFFLE(__shfl_sync, Shuffle::index)
VIDRIAL_SHUFFLE(__shfl_up_sync, Shuffle::up)
VIDRIAL_SHUFFLE(__shfl_down_sync, Shuffle::down)
VIDRIAL_SHUFFLE(__shfl_xor_sync, Shuffle::butterfly)

#define VIDRIAL_REDUCE(T, name, kind) \
  inline T name(unsigned mask, T x) { return reduce(vidrial::emulator::Reduction::kind, mask, x); }
VIDRIAL_REDUCE(int, __reduce_add_sync, add)
VIDRIAL_REDUCE(int, __reduce_min_sync, min)
VIDRIAL_REDUCE(int, __reduce_max_sync, max)
VIDRIAL_REDUCE(unsigned, __reduce_add_sync, add)
VIDRIAL_REDUCE(unsigned, __reduce_min_sync, min)
VIDRIAL_REDUCE(unsigned, __reduce_max_sync, max)
VIDRIAL_REDUCE(unsigned, __reduce_and_sync, all_bits)
VIDRIAL_REDUCE(unsigned, __reduce_or_sync, any_bits)
VIDRIAL_REDUCE(unsigned, __reduce_xor_sync, odd_bits)

inline unsigned __ballot_sync(unsigned mask, int x) {
  return __reduce_or_sync(mask, unsigned(x != 0) << threadIdx.x % warpSize);
}
inline int __any_sync(unsigned mask, int x) { return __ballot_sync(mask, x) != 0; }
inline int __all_sync(unsigned mask, int x) { return __ballot_sync(mask, !x) == 0; }

#define VIDRIAL_EXTREMES(T, A, B)                                  \
  inline T min(A a, B b) { return (T)b < (T)a || a != a ? b : a; } \
  inline T max(A a, B b) { return (T)a < (T)b || a != a ? b : a; }
#define VIDRIAL_MIXED_EXTREMES(Narrow, Wide)                                    \
  VIDRIAL_EXTREMES(Narrow, Narrow, Narrow) VIDRIAL_EXTREMES(Wide, Narrow, Wide) \
  VIDRIAL_EXTREMES(Wide, Wide, Narrow) VIDRIAL_EXTREMES(Wide, Wide, Wide)
VIDRIAL_MIXED_EXTREMES(int, unsigned)
VIDRIAL_MIXED_EXTREMES(long, unsigned long)
VIDRIAL_MIXED_EXTREMES(long long, unsigned long long)
VIDRIAL_MIXED_EXTREMES(float, double)

#define VIDRIAL_ATOMIC(name, value)                                              \
  template <class T>                                                             \
  T name(T* at, std::type_identity_t<T> x) {                                     \
    return vidrial::emulator::atomically(at, [x](T old) -> T { return value; }); \
  }
VIDRIAL_ATOMIC(atomicAdd, old + x)
VIDRIAL_ATOMIC(atomicSub, old - x)
VIDRIAL_ATOMIC(atomicExch, x)
VIDRIAL_ATOMIC(atomicMin, min(old, x))
VIDRIAL_ATOMIC(atomicMax, max(old, x))
VIDRIAL_ATOMIC(atomicAnd, old & x)
VIDRIAL_ATOMIC(atomicOr, old | x)
VIDRIAL_ATOMIC(atomicXor, old ^ x)

template <class T>
T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> x) {
  return vidrial::emulator::atomically(at, [=](T old) { return old == expected ? x : old; });
}

template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> void __stcg(T* to, T x) { *to = x; }
template <class T> void __stcs(T* to, T x) { *to = x; }

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero(unsigned(x)); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline int __dp2a_lo(int halves, int bytes, int sum) {
  return sum + int16_t(halves) * int8_t(bytes) + (halves >> 16) * int8_t(bytes >> 8);
}
inline int __dp2a_hi(int halves, int bytes, int sum) { return __dp2a_lo(halves, bytes >> 16, sum); }

// Macros, for the C library declares these names without defining them.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define rsqrtf(x) (1 / sqrtf(x))
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0 * copysignf(1, b) : a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fmaf_rz(float a, float b, float c) {
  const double sum = double(a) * b + c;
  const float nearest = sum;
  return __uint_as_float(__float_as_uint(nearest) - (fabs(nearest) > fabs(sum)));
}
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fadd_rd(float a, float b) {
  const float sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  return error < 0 ? nextafterf(sum, -INFINITY) : sum;
}
// clang-format on
