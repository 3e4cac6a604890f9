// Atomic operations on global memory, among all the blocks of a grid.
#pragma once

#include <vidrial/arch/thread.cuh>

namespace vidrial::arch {

struct alignas(16) Bits128 {
  uint64_t low, high;
};

// These two need Hopper.
VIDRIAL_FN Bits128 atomic_load(const void* from) {
  Bits128 x;
  asm volatile("{ .reg .b128 x; ld.relaxed.gpu.global.b128 x, [%2]; mov.b128 {%0, %1}, x; }"
               : "=l"(x.low), "=l"(x.high)
               : "l"(from)
               : "memory");
  return x;
}

// Writes `value` if `expected` is there.
VIDRIAL_FN void compare_and_set(void* at, Bits128 expected, Bits128 value) {
  asm volatile(
      "{ .reg .b128 expected, value, old; mov.b128 expected, {%1, %2}; mov.b128 value, {%3, %4};"
      " atom.relaxed.gpu.global.cas.b128 old, [%0], expected, value; }" ::"l"(at),
      "l"(expected.low), "l"(expected.high), "l"(value.low), "l"(value.high)
      : "memory");
}

VIDRIAL_FN uint64_t load_in_order(const uint64_t* from) {
  uint64_t x;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(from) : "memory");
  return x;
}

VIDRIAL_FN void store_in_order(uint64_t* to, uint64_t x) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(x) : "memory");
}

// Writes `value` if `expected` is there, and says whether it was.
VIDRIAL_FN bool compare_and_set(uint64_t* at, uint64_t expected, uint64_t value) {
  uint64_t old;
  asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], %2, %3;"
               : "=l"(old)
               : "l"(at), "l"(expected), "l"(value)
               : "memory");
  return old == expected;
}

// Both return the value before.
VIDRIAL_FN uint32_t increment(uint32_t* at) {
  uint32_t old;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], -1;" : "=r"(old) : "l"(at) : "memory");
  return old;
}

// What was written before it is visible to whoever increments later.
VIDRIAL_FN uint32_t increment_in_order(uint32_t* at) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], -1;" : "=r"(old) : "l"(at) : "memory");
  return old;
}

}  // namespace vidrial::arch
