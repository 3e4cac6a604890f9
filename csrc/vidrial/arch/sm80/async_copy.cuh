// Asynchronous copies from global to shared memory, where TMA is missing or cannot reach.
#pragma once

#include <vidrial/arch/sm80/mbarrier.cuh>

namespace vidrial::arch {

// Unless `present`, it reads nothing and writes zero.
VIDRIAL_FN void copy_word(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(present ? 4 : 0)
               : "memory");
}

VIDRIAL_FN void copy_piece(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

// Of a piece's 16 bytes it reads only these, and writes zeros for the rest.
VIDRIAL_FN void copy_piece(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

// Keeps the barrier's phase open until this thread's copies have landed.
VIDRIAL_FN void hold_for_copies(Barrier& done) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(done.address()) : "memory");
}

VIDRIAL_FN void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes a group of the copies that this thread has started since its last one.
VIDRIAL_FN void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once only its last `Pending` groups may be in flight.
template <int Pending>
VIDRIAL_FN void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace vidrial::arch
