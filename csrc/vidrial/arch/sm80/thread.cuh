// Barriers among warps, and a thread's registers.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

// Named barrier 0 belongs to __syncthreads.
VIDRIAL_FN void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

VIDRIAL_FN void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Waits too, and says whether any thread's condition holds.
VIDRIAL_FN bool named_barrier_any(int id, int threads, bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(int(condition))
      : "memory");
  return any;
}

// Keeps the compiler from moving a read or a write of the register across this point.
VIDRIAL_FN void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
VIDRIAL_FN void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
VIDRIAL_FN void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Leaves the register with an unspecified value, at no cost.
VIDRIAL_FN void forget(float& value) { asm volatile("" : "=f"(value)::"memory"); }
VIDRIAL_FN void forget(int& value) { asm volatile("" : "=r"(value)::"memory"); }

// The emulator reports an index that lies outside a shared tile. A GPU does nothing.
VIDRIAL_FN void check_index(const char* /*what*/, int /*index*/, int /*limit*/) {}

VIDRIAL_FN uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace vidrial::arch
