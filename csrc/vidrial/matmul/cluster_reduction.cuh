// Split-K within a cluster. The blocks share out a tile's sums in groups of 32 columns. Each sends
// its part of a group into the shared memory of its owner, which adds them up, always in one order.
#pragma once

#include <vidrial/matmul/workspace.cuh>

namespace vidrial::matmul {

// Calls write(task, total) for each group that falls to this warp. The parts overwrite the
// `stages`, so this must be the block's only task. The cluster's barrier waits for the producer and
// the spare warps to exit.
template <class Config, class Stages, class F>
VIDRIAL_FN void reduce_in_cluster(const Accumulator<Config::cols>& sums, const Task& task,
                                  Stages& stages, int warpgroup, F&& write) {
  constexpr int blocks = Config::blocks_per_cluster, groups = Config::cols / 32;
  using Group = Fragment<float, WholeLines<mma_rows>>;
  constexpr int values = Group::Partition::values, turns = ceil_div(groups, blocks);
  using Inbox = SharedTile<float, mma_rows, 32>[Config::warpgroups][turns][blocks];
  static_assert(sizeof(Inbox) <= sizeof(stages));
  const auto& inbox = reinterpret_cast<Inbox&>(stages)[warpgroup];
  const unsigned first_owner = warp_index() * groups % blocks;

  Cluster<blocks>::sync();  // all are done with their stages
  unroll<groups>([&](int group) {
    Group some;
    memcpy(some.values, sums.values + group * values, sizeof(some.values));
    const int owner = (first_owner + group) % blocks;
    const auto to = inbox[group / blocks][task.part].view();
    if (owner == task.part) store(to, some);
    else store(Cluster<blocks>::map(to, owner), some);
  });
  Cluster<blocks>::sync();

  unroll<turns>([&](int turn) {
    const int group = turn * blocks + (task.part + blocks - first_owner) % blocks;
    if (group >= groups) return;
    Accumulator<32> total = {};
    unroll<blocks>([&](int part) {
      Group some = {};
      if (part < task.parts) load(some, inbox[turn][part].view());
      unroll<values>([&](int i) { total.values[i] += some.values[i]; });
    });
    write(task.from({0, 32 * group}), total);
  });
}

}  // namespace vidrial::matmul
