// Thread block clusters. A block's peers are the others of its cluster, and a rank numbers each.
#pragma once

#include <vidrial/arch/sm90/tma.cuh>

namespace vidrial::arch {

// The cluster's barrier counts every thread that has not exited.
VIDRIAL_FN void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
VIDRIAL_FN void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Of this thread's writes it publishes only those of Barrier::init, and so needs no full fence.
VIDRIAL_FN void cluster_arrive_after_init() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

// The same place in the shared memory of the block of this rank.
VIDRIAL_FN void* map_shared_rank(const void* pointer, int rank) {
  void* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return mapped;
}

// Arrives at that block's barrier. It does not publish this thread's writes there.
VIDRIAL_FN void arrive_at_rank(Barrier& barrier, int rank) {
  asm volatile(
      "{ .reg .b32 mapped; mapa.shared::cluster.u32 mapped, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [mapped]; }" ::"r"(barrier.address()),
      "r"(rank)
      : "memory");
}

// A tma_load into each block that has its bit in `ranks`. Each one's barrier counts the bytes.
VIDRIAL_FN void tma_multicast(uint32_t to, const void* map, const TmaCoordinates& at, Barrier& done,
                              Reuse reuse, unsigned short ranks) {
#define VIDRIAL_TMA_MULTICAST(hint, policy)                                                      \
  asm volatile(                                                                                  \
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"              \
      ".multicast::cluster" hint " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8" policy            \
      ";" ::"r"(to),                                                                             \
      "l"(map), "r"(done.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), \
      "h"(ranks), "l"(evict_first())                                                             \
      : "memory")
  if (reuse == Reuse::likely) VIDRIAL_TMA_MULTICAST("", "");
  else VIDRIAL_TMA_MULTICAST(".L2::cache_hint", ", %9");
#undef VIDRIAL_TMA_MULTICAST
}

}  // namespace vidrial::arch
