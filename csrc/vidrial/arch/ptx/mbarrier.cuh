// A barrier in shared memory that counts both arrivals and the bytes of TMA loads.
#pragma once

#include <vidrial/arch/ptx/thread.cuh>

namespace vidrial::arch {

class Barrier {
 public:
  VIDRIAL_FN void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  VIDRIAL_FN void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Only TMA counts bytes. Other copies hold the barrier open themselves.
  VIDRIAL_FN void arrive_expecting(int bytes) {
    if constexpr (!hopper) return arrive();
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is complete.
  VIDRIAL_FN void wait(int parity) {
#ifdef VIDRIAL_BARRIER_TIMEOUT_NS
    const uint64_t start = nanoseconds();
    while (!test(parity)) {
      if (nanoseconds() - start > VIDRIAL_BARRIER_TIMEOUT_NS) __trap();
    }
#else
    if constexpr (hopper) {
      asm volatile(
          "{ .reg .pred done;\n"
          "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
          "@!done bra retry; }" ::"r"(address()),
          "r"(parity)
          : "memory");
    } else {
      // This test does not suspend the warp, and asking again at once would slow the others.
      asm volatile(
          "{ .reg .pred done;\n"
          "retry: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
          "@!done nanosleep.u32 20;\n"
          "@!done bra retry; }" ::"r"(address()),
          "r"(parity)
          : "memory");
    }
#endif
  }

  VIDRIAL_FN uint32_t address() const { return shared_address(&state); }

 private:
  VIDRIAL_FN bool test(int parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  uint64_t state;
};

}  // namespace vidrial::arch
