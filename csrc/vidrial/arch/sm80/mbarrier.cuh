// A barrier in shared memory that counts both arrivals and the bytes of TMA loads.
#pragma once

#include <vidrial/arch/sm80/thread.cuh>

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

  VIDRIAL_FN void arrive_expecting(int bytes);

  // Returns once the phase of this parity is complete.
  VIDRIAL_FN void wait(int parity) {
#ifdef VIDRIAL_BARRIER_TIMEOUT_NS
    const uint64_t start = nanoseconds();
    while (!test(parity)) {
      if (nanoseconds() - start > VIDRIAL_BARRIER_TIMEOUT_NS) __trap();
    }
#else
    wait_without_limit(parity);
#endif
  }

  // Whether `wait` would return at once. It may say no although it would.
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

  VIDRIAL_FN uint32_t address() const { return shared_address(&state); }

 private:
  VIDRIAL_FN void wait_without_limit(int parity);

  uint64_t state;
};

}  // namespace vidrial::arch
