// Deals the tiles of many problems to a persistent grid, with no counter in memory.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial {

struct Job {
  int problem, tile;
};

// For tiles whose cost grows evenly with their number, as under a causal mask; equal costs are a
// special case. Problems run in groups that share the L2 cache. A group is sorted by cost, and the
// groups alternate between rising and falling, the last one falling. Blocks take jobs left to
// right, then right to left, so that the slopes cancel and all blocks finish together.
struct ZigzagSchedule {
  unsigned problems, tiles, group_size;

  constexpr VIDRIAL_FN unsigned jobs() const { return problems * tiles; }

  constexpr VIDRIAL_FN Job job(unsigned index) const {
    // Counted from the end, the one short group comes first in time, where it unbalances least.
    const unsigned from_end = jobs() - 1 - index;
    const unsigned group = from_end / (group_size * tiles), within = from_end % (group_size * tiles);
    const unsigned remaining = problems - group * group_size;
    const unsigned members = remaining < group_size ? remaining : group_size;
    const unsigned level = within / members;
    return {int(remaining - 1 - within % members), int(group % 2 ? tiles - 1 - level : level)};
  }

  static constexpr VIDRIAL_FN unsigned index(unsigned round, unsigned block, unsigned blocks) {
    return round * blocks + (round % 2 ? blocks - 1 - block : block);
  }

  // Calls f(job) for each job of this block. A grid of at most jobs() gives every block one.
  template <class F>
  VIDRIAL_FN void for_each_job(F&& f) const {
    for (unsigned round = 0; index(round, blockIdx.x, gridDim.x) < jobs(); ++round) {
      f(job(index(round, blockIdx.x, gridDim.x)));
    }
  }
};

}  // namespace vidrial
