// Atomic operations on global memory, among all the blocks of a grid. All take 64 bits, for the PTX
// memory model orders two accesses only if they have the same size.
#pragma once

#include <vidrial/arch/thread.cuh>

namespace vidrial::arch {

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
VIDRIAL_FN uint64_t add(uint64_t* at, uint64_t x) {
  uint64_t old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(at), "l"(x)
               : "memory");
  return old;
}

// What was written before it is visible to whoever adds later.
VIDRIAL_FN uint64_t add_in_order(uint64_t* at, uint64_t x) {
  uint64_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(at), "l"(x)
               : "memory");
  return old;
}

}  // namespace vidrial::arch
