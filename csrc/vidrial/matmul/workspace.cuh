// The split-K workspace. Each warp stores its partial sums, and the last to arrive adds up all the
// parts, always in one order.
#pragma once

#include <vidrial/matmul/tile_scheduler.cuh>

namespace vidrial::matmul {

template <class Scheduler, int Warps>
struct SplitKWorkspace {
  const Global<float, 3, 2>& slots;
  const Counters& counters;

  static VIDRIAL_FN SplitKWorkspace assemble(const Global<float, 3, 2>& slots,
                                             const Counters& counters) {
    return {slots, counters};
  }

  // One other warp opens the counters of the block's tasks, so that no consumer waits for memory.
  template <class Products>
  VIDRIAL_FN void open(const Products& products) const {
    Scheduler::for_each(products, [&](const Task& task) {
      if (task.parts > 1 && lane_index() < Warps) counter(task, lane_index()).open();
      __syncwarp();
    });
    arch::named_barrier_arrive(barrier, (Warps + 1) * warp_threads);
  }

  VIDRIAL_FN void wait_until_open() const {
    arch::named_barrier_wait(barrier, (Warps + 1) * warp_threads);
  }

  template <class Sums>
  VIDRIAL_FN void store_partial(const Sums& sums, const Task& task, int warpgroup) const {
    store(slot(task, task.part, warpgroup), sums);
  }

  // True if this warp was the last, and `sums` now has the total.
  template <class P>
  VIDRIAL_FN bool reduce_if_last(Fragment<float, P>& sums, const Task& task, int warpgroup) const {
    const Counter own = counter(task, threadIdx.x / warp_threads % Warps);
    __syncwarp();
    if (!any_lane(lane_index() == 0 && own.arrive())) return false;
    __syncwarp();

    constexpr int together = Scheduler::parts_together;
    fill(sums, 0.f);
    for (int first = 0; first < task.parts; first += together) {
      Fragment<float, P> parts[together];
      unroll<together>([&](int i) { load(parts[i], slot(task, first + i, warpgroup)); });
      unroll<together>(
          [&](int i) { for_each_element<P>([&](Element e) { sums[e] += parts[i][e]; }); });
    }
    return true;
  }

 private:
  static constexpr int barrier = 1;

  VIDRIAL_FN Counter counter(const Task& task, int warp) const {
    return Counter(counters, (blockIdx.x - task.part) * Warps + warp, task.parts);
  }

  VIDRIAL_FN auto slot(const Task& task, int part, int warpgroup) const {
    auto tile = slots.matrix((blockIdx.x - task.part) * Scheduler::splits_a_block + part)
                    .from(warpgroup * mma_rows);
    tile.rows = part < task.parts ? task.live().row : 0;
    return tile;
  }
};

}  // namespace vidrial::matmul
