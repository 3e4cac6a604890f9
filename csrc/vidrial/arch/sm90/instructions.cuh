// Hopper's form of each function that sm80/instructions.cuh explains.
#pragma once

#include <vidrial/arch/common.cuh>

namespace vidrial::arch {

VIDRIAL_FN bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

VIDRIAL_FN void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

VIDRIAL_FN void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

VIDRIAL_FN void add_pair(float* to, float first, float second) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second)
               : "memory");
}

VIDRIAL_FN uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

VIDRIAL_FN void Barrier::arrive_expecting(int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
               : "memory");
}

VIDRIAL_FN void Barrier::wait_without_limit(int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(address()),
      "r"(parity)
      : "memory");
}

}  // namespace vidrial::arch
