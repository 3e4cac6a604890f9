// The functions that each generation defines in its own way.
#pragma once

#include <vidrial/arch/common.cuh>

namespace vidrial::arch {

// True in one lane of a converged warp, the same lane every time.
VIDRIAL_FN bool elect_one() { return lane_index() == 0; }

// A kernel that `starts_early` calls it before it touches global memory. The next such kernel may
// then start too, and come this far.
VIDRIAL_FN void wait_for_earlier_kernels() {}

// Orders this thread's ordinary reads and writes of shared memory before those of TMA and WGMMA.
VIDRIAL_FN void fence_shared_for_async() {}

// Adds to two neighbours in global memory, each atomically.
VIDRIAL_FN void add_pair(float* to, float first, float second) {
  atomicAdd(to, first), atomicAdd(to + 1, second);
}

// Of two registers of bfloat16.
VIDRIAL_FN uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t minus_zeros = 0x80008000;
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(minus_zeros));
  return product;
}

// Only TMA counts bytes. Other copies hold the barrier open themselves.
VIDRIAL_FN void Barrier::arrive_expecting(int /*bytes*/) { arrive(); }

// This test does not suspend the warp, and asking again at once would slow the others.
VIDRIAL_FN void Barrier::wait_without_limit(int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done nanosleep.u32 20;\n"
      "@!done bra retry; }" ::"r"(address()),
      "r"(parity)
      : "memory");
}

}  // namespace vidrial::arch
