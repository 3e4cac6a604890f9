// The tensor memory accelerator. Coordinates run from the innermost dimension outwards.
#pragma once

#include <vidrial/arch/sm80/mbarrier.cuh>

namespace vidrial::arch {

// The cache policy for memory that is read once.
VIDRIAL_FN uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

VIDRIAL_FN void tma_load(uint32_t to, const void* map, const TmaCoordinates& at, Barrier& done,
                         Reuse reuse) {
#define VIDRIAL_TMA_LOAD(hint, policy)                                                            \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2]" policy ";" ::"r"(to),                    \
               "l"(map), "r"(done.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),     \
               "r"(at[4]), "l"(evict_first())                                                     \
               : "memory")
  if (reuse == Reuse::likely) VIDRIAL_TMA_LOAD("", "");
  else VIDRIAL_TMA_LOAD(".L2::cache_hint", ", %8");
#undef VIDRIAL_TMA_LOAD
}

// In im2col mode, for a map with so many `dims` of space. `at` is (c, w, h, d, n), and `tap` is
// added to the w, h and d of each pixel.
VIDRIAL_FN void tma_load_im2col(uint32_t to, const void* map, int dims, const TmaCoordinates& at,
                                const int (&tap)[3], Barrier& done) {
#define VIDRIAL_TMA_IM2COL(rank, coordinates, offsets)                                           \
  asm volatile(                                                                                  \
      "cp.async.bulk.tensor." rank                                                               \
      ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, " coordinates \
      ", %7}], [%2], {" offsets "};" ::"r"(to),                                                  \
      "l"(map), "r"(done.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), \
      "h"(short(tap[0])), "h"(short(tap[1])), "h"(short(tap[2]))                                 \
      : "memory")
  if (dims == 2) VIDRIAL_TMA_IM2COL("4d", "%4, %5", "%8, %9");
  else if (dims == 3) VIDRIAL_TMA_IM2COL("5d", "%4, %5, %6", "%8, %9, %10");
  else VIDRIAL_TMA_IM2COL("3d", "%4", "%8");
#undef VIDRIAL_TMA_IM2COL
}

// Both bring memory into the L2 cache.
VIDRIAL_FN void tma_prefetch(const void* map, const TmaCoordinates& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

VIDRIAL_FN void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
}

VIDRIAL_FN void tma_store(const void* map, const TmaCoordinates& at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(map),
      "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// A store that adds to what is there.
VIDRIAL_FN void tma_reduce_add(const void* map, const TmaCoordinates& at, uint32_t from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group"
      " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(map),
      "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

VIDRIAL_FN void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
VIDRIAL_FN void tma_wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Returns once they have also written their tensors.
VIDRIAL_FN void tma_wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders TMA's accesses to global memory with ordinary ones, such as those to a semaphore.
VIDRIAL_FN void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

VIDRIAL_FN void tma_prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

}  // namespace vidrial::arch
