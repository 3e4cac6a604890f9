// The split-K workspace. Each warp stores its partial sums. Once all have arrived, they share out
// the sums in groups, and add up the parts of each, always in one order.
#pragma once

#include <vidrial/matmul/tile_scheduler.cuh>

namespace vidrial::matmul {

// 32 columns of float32 sums, in an order that fills whole lines of memory.
template <int Rows>
using WholeLines = Partition<Rows, 32, Layout<Ints<8, 4, Rows / 16>, Ints<4 * Rows, 1, 16>>,
                             Layout<Ints<4, 4>, Ints<Rows, 4>>>;

// A thread's sums are Count fragments of P, one below the other. They begin at `inset` in the tile,
// and the task's corner is theirs. A float32 result needs them Compensated.
template <class Scheduler, int Warps, class P, int Count = 1, bool Compensated = false>
struct SplitKWorkspace {
  // A narrow tile is one group that keeps its order, so that only its live columns are stored.
  using Stored = conditional_t<Scheduler::narrow, P, WholeLines<P::rows>>;
  using Slots = Global<float, 3, Stored::run>;
  const Slots& slots;
  const Counters& counters;

  static VIDRIAL_FN SplitKWorkspace assemble(const Slots& slots, const Counters& counters) {
    return {slots, counters};
  }

  // One lane calls it for each warp, before that warp's `reduce`.
  VIDRIAL_FN void open(const Task& task, int warp) const { counter(task, warp).open(); }

  VIDRIAL_FN void store_partial(const Fragment<float, P>* sums, const Task& task,
                                Place inset) const {
    unroll<groups>([&](int group) {
      Fragment<float, Stored> some;
      memcpy(some.values, sums[group / across].values + group % across * Stored::values,
             sizeof(some.values));
      store(slot(task, task.part, inset, group), some);
    });
  }

  // Calls write(task, total) for each group that falls to this warp.
  template <class F>
  VIDRIAL_FN void reduce(const Task& task, Place inset, F&& write) const {
    const int warp = threadIdx.x / warp_threads % Warps;
    const Counter own = counter(task, warp);
    const int before = by_first_lane([&] { return own.fetch_increment_in_order(); });
    const int later = task.parts - 1 - before % departure;
    const auto add_up = [&](int first, int step) {
#pragma unroll 1
      for (int group = first; group < groups; group += step) {
        auto total = total_of(task, inset, group);
        write(task.from(corner_of(group)), total);
      }
    };
    if constexpr (groups == 1) return add_up(later, 1);

    // A block that is not resident may need this one's SM, so the wait has a limit. If a warp
    // departs before the last one arrives, that one takes every group.
    const auto is_complete = [&](int count) { return count % departure == task.parts; };
    const bool stays = later == 0 || by_first_lane([&] {
                         int polls = most_polls;
                         while (polls && !is_complete(own.load_in_order())) --polls;
                         return polls;
                       });
    const auto depart = [&] { return own.fetch_increment_in_order(departure); };
    if (!stays && !is_complete(by_first_lane(depart))) return;
    const bool takes_all = later == 0 && before >= departure;
    add_up(takes_all ? 0 : (later + warp * groups) % task.parts, takes_all ? 1 : task.parts);
    if (stays && lane_index() == 0) own.fetch_increment(departure);
  }

 private:
  static constexpr int across = P::cols / Stored::cols, groups = Count * across, most_polls = 32;
  // A counter has the arrivals, and, if warps wait for one another, this much for each departure.
  static constexpr int departure = 1 << 12, increments_a_part = groups > 1 ? 1 + departure : 1;

  static VIDRIAL_FN Place corner_of(unsigned group) {
    return {int(group / across * P::rows), int(group % across * Stored::cols)};
  }

  // What f() gives the first lane, whose loads and stores are in order with those of the others.
  template <class F>
  static VIDRIAL_FN int by_first_lane(F&& f) {
    __syncwarp();
    const int result = __shfl_sync(~0u, lane_index() == 0 ? int(f()) : 0, 0);
    __syncwarp();
    return result;
  }

  VIDRIAL_FN auto total_of(const Task& task, Place inset, int group) const {
    constexpr int together = Scheduler::parts_together;
    Fragment<float, MmaPartition<P::rows, Stored::cols>> total = {}, carry = {};
    for (int first = 0; first < task.parts; first += together) {
      Fragment<float, Stored> parts[together];
      unroll<together>([&](int i) { load(parts[i], slot(task, first + i, inset, group)); });
      unroll<together>([&](int i) {
        auto& to = Compensated ? carry : total;
        unroll<Stored::values>([&](int value) { to.values[value] += parts[i].values[value]; });
        if constexpr (Compensated) add_compensated(total, carry);
      });
    }
    return total;
  }

  static VIDRIAL_FN int first_block(const Task& task) {
    return blockIdx.x - task.part * task.part_stride;
  }

  VIDRIAL_FN Counter counter(const Task& task, int warp) const {
    return Counter(counters, first_block(task) * Warps + warp, task.parts * increments_a_part);
  }

  VIDRIAL_FN auto slot(const Task& task, int part, Place inset, int group) const {
    auto tile =
        slots.matrix(first_block(task) * Scheduler::splits_a_block + part * task.part_stride)
            .from(inset.row, inset.col);
    const int rows = Scheduler::narrow ? task.live().row : round_up(task.live().row, 16);
    tile.rows = part < task.parts ? rows : 0;
    return tile.from(corner_of(group).row, corner_of(group).col);
  }
};

}  // namespace vidrial::matmul
