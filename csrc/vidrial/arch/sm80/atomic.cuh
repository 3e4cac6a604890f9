// Atomic operations on global memory, among all the blocks of a grid. All take 64 bits, for the PTX
// memory model orders two accesses only if they have the same size.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

VIDRIAL_FN uint64_t atomic_load(const uint64_t* from) {
  uint64_t x;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(from) : "memory");
  return x;
}

// What was written before a release is visible after an acquire that finds its value.
VIDRIAL_FN uint64_t load_acquire(const uint64_t* from) {
  uint64_t x;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(from) : "memory");
  return x;
}

VIDRIAL_FN void store_release(uint64_t* to, uint64_t x) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(x) : "memory");
}

// Writes `value` if `expected` is there.
VIDRIAL_FN void compare_and_set(uint64_t* at, uint64_t expected, uint64_t value) {
  asm volatile("{ .reg .b64 old; atom.relaxed.gpu.global.cas.b64 old, [%0], %1, %2; }" ::"l"(at),
               "l"(expected), "l"(value)
               : "memory");
}

// Both return the value before.
VIDRIAL_FN uint64_t increment(uint64_t* at, uint64_t by = 1) {
  uint64_t old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(at), "l"(by)
               : "memory");
  return old;
}

// What was written before it is visible to whoever increments later.
VIDRIAL_FN uint64_t increment_in_order(uint64_t* at, uint64_t by = 1) {
  uint64_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(at), "l"(by)
               : "memory");
  return old;
}

}  // namespace vidrial::arch
