// Warp specialisation: one warp loads, and whole warpgroups compute.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial {

inline constexpr int spare_warps = warpgroup_threads / warp_threads - 1;

template <int Consumers, int LeastProducerRegisters = 24>
struct WarpRoles {
  static_assert(1 <= Consumers && Consumers <= 4,
                "WarpRoles takes from 1 to 4 consumer warpgroups");
  static constexpr int threads = (Consumers + 1) * warpgroup_threads;
  static constexpr int consumer_warps = Consumers * warpgroup_threads / warp_threads;

  // On Hopper the block starts with equal shares of the register file, in steps of 8. The producer
  // then keeps what the consumers cannot use. Asking for more than the pool would wait for ever.
  static constexpr int pool = 65536 / threads / 8 * 8 * (Consumers + 1);
  static constexpr int consumer_registers = (pool - LeastProducerRegisters) / Consumers / 8 * 8;
  static constexpr int producer_registers = pool - Consumers * consumer_registers;
  static constexpr bool trades_registers = Arch::has_setmaxnreg && Consumers > 1;

  // Calls produce() in one warp and consume(number) in each consumer warpgroup.
  template <class Produce, class Consume>
  static VIDRIAL_FN void split(Produce&& produce, Consume&& consume) {
    split(produce, consume, [](int) {});
  }

  // The other warps of the producer's warpgroup call assist(a number from 0).
  template <class Produce, class Consume, class Assist>
  static VIDRIAL_FN void split(Produce&& produce, Consume&& consume, Assist&& assist) {
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      if constexpr (trades_registers) arch::shrink_registers<producer_registers>();
      const int warp = warp_index();
      if (warp == 0) produce();
      else assist(warp - 1);
      if constexpr (!Arch::has_tma) arch::wait_for_copies();
    } else {
      if constexpr (trades_registers) arch::grow_registers<consumer_registers>();
      consume(warpgroup - 1);
    }
  }
};

// Waits for the rest of a consumer warpgroup, and says whether any thread's condition holds.
VIDRIAL_FN bool sync_warpgroup(int warpgroup, bool condition = false) {
  constexpr int after_those_of_ping_pong = 8;
  return arch::named_barrier_any(after_those_of_ping_pong + warpgroup, warpgroup_threads,
                                 condition);
}

// Makes warpgroups start their products in rotation, so that one's softmax or epilogue runs under
// another's products. Each must `wait` and `arrive` equally often. With one it does nothing.
template <int Warpgroups, int FirstBarrier = 1>
class PingPong {
 public:
  VIDRIAL_FN explicit PingPong(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == Warpgroups - 1) arrive();
  }

  VIDRIAL_FN void wait() const {
    if constexpr (Warpgroups > 1)
      arch::named_barrier_wait(FirstBarrier + warpgroup, 2 * warpgroup_threads);
  }

  VIDRIAL_FN void arrive() const {
    const int next = warpgroup == Warpgroups - 1 ? 0 : warpgroup + 1;
    if constexpr (Warpgroups > 1)
      arch::named_barrier_arrive(FirstBarrier + next, 2 * warpgroup_threads);
  }

 private:
  int warpgroup;
};

}  // namespace vidrial
