// Asynchronous copies of single words from global to shared memory, for what TMA cannot address.
#pragma once

#include <vidrial/arch/mbarrier.cuh>

namespace vidrial::arch {

// Unless `present`, it reads nothing and writes zero.
VIDRIAL_FN void copy_word(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(present ? 4 : 0)
               : "memory");
}

// Keeps the barrier's phase open until this thread's copies have landed.
VIDRIAL_FN void hold_for_copies(Barrier& done) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(done.address()) : "memory");
}

VIDRIAL_FN void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace vidrial::arch
