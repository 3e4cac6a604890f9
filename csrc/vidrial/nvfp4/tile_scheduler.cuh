// From the products to the tasks of the GEMM that expands its weights in registers. It computes the
// transpose: a task's rows are the weight's, and its columns are rows of the activations.
#pragma once

#include <vidrial/matmul/tile_scheduler.cuh>

namespace vidrial::nvfp4 {

// Groups of rows, each with its own weight. With no offsets, one group has all the rows.
struct Experts : matmul::Groups<false> {
  static VIDRIAL_FN Experts assemble(Groups groups) { return {groups}; }
  VIDRIAL_FN bool on_device() const { return ends.raw.data; }

  // The block's threads share the work, so that all the offsets take one trip to memory.
  VIDRIAL_FN void validate() {
    if (count == 1) return;
    bool falls = false;
#pragma unroll 1
    for (int i = threadIdx.x + 1; i < count; i += blockDim.x) {
      falls |= ends.live_size(i, capacity) < ends.live_size(i - 1, capacity);
    }
    constexpr int barrier = 3;  // the GEMM and its operands have those before
    if (arch::named_barrier_any(barrier, blockDim.x, falls)) capacity = 0;
  }
};

// Which of a weight's rows, its lines, a thread sums. A warpgroup has mma_m groups of 64 rows. In a
// dual product the rows are eight lines of the gate, the same eight of the other weight, and so on,
// so that a thread holds both factors of an element.
template <class Config>
struct Lines {
  static constexpr int weights = Config::dual ? 2 : 1;
  static constexpr int between_groups = Config::warpgroups * mma_rows;
  static constexpr int tile_rows = Config::mma_m * between_groups, in_tile = tile_rows / weights;

  // Half a warp takes every other line, so that its loads of eight bytes have no bank conflict.
  static VIDRIAL_FN int first(int warpgroup_row) {
    const unsigned warp = threadIdx.x / warp_threads % 4, quad = lane_index() / 4;
    return (warpgroup_row + 16 * warp) / weights + quad % 4 * 2 + quad / 4;
  }
  static constexpr VIDRIAL_FN int offset(int group, int slot) {
    return group * between_groups / weights + (Config::dual ? 0 : 8 * slot);
  }
};

// Stream-K over the live tiles of all groups. Tiles that read the same weights follow each other.
template <class Config>
struct Scheduler {
  static constexpr bool narrow = true;
  static constexpr int splits_a_block = 2;
  static constexpr int parts_together = Config::mma_m * Config::cols > 32 ? 1 : 4;

  template <class F>
  static VIDRIAL_FN void for_each(const Experts& experts, F&& f) {
    using L = Lines<Config>;
    const int down = ceil_div(experts.cols, L::in_tile);
    const auto across = [](Range rows) { return ceil_div(rows.size(), Config::cols); };
    ProblemCache groups([&](int group) { return experts[group].rows; });
    const auto count = [&](int group) -> unsigned { return down * across(groups.own(group)); };
    const bool alone = experts.count == 1;  // which needs no search
    const unsigned tiles = alone ? uniform(count(0)) : count_tiles(experts.count, count).total;

    const unsigned steps = ceil_div(experts.depth, Config::depth);
    const unsigned share = uniform(share_of(tiles, steps));
    unsigned at = blockIdx.x * share;
    const unsigned end = min(at + share, tiles * steps);

    // Unlike `stream_k`, it searches only at the start of a group, for a tile may have three steps.
    // Uniform values keep the main loop's addresses in uniform registers.
    TileLocator locator;
    int expert = 0, row = down, col = 0;
    Range rows;
    for (unsigned tile = at / steps; at < end; ++tile) {
      if (row == down) {
        const Job job = alone ? Job{0, int(tile)} : locator.find(tile, experts.count, count);
        expert = job.problem, rows = alone ? groups.own(0) : groups.found(expert);
        rows = {uniform(rows.begin), uniform(rows.end)};
        row = uniform(unsigned(job.tile) / across(rows));
        col = uniform(job.tile) - row * across(rows);
      }
      const unsigned origin = tile * steps, stop = min(origin + steps, end);
      int part = 0, parts = 1;
      if (stop - at < steps) {
        part = blockIdx.x - origin / share;
        parts = (origin + steps - 1) / share - origin / share + 1;
      }
      const Range k{int(at - origin) * Config::depth, int(stop - origin) * Config::depth};
      f(matmul::Task{expert,
                     {row * L::tile_rows, rows.begin + col * Config::cols},
                     {L::weights * round_up(experts.cols, 8), rows.end},
                     {k.begin, min(k.end, experts.depth)},
                     part,
                     parts,
                     1,
                     across(rows) > 1 ? Reuse::likely : Reuse::never,
                     Reuse::likely});
      at = stop;
      if (++col == across(rows)) col = 0, ++row;
    }
  }

 private:
  // The steps of one block. Splitting a tile costs so much that whole ones often end sooner.
  static VIDRIAL_FN unsigned share_of(unsigned tiles, unsigned steps) {
    constexpr unsigned merge_steps = (Config::cols > 32 ? 2048 : 1024) / Config::depth;
    const unsigned whole = (tiles + gridDim.x - 1) / gridDim.x * steps;
    const unsigned share = max((tiles * steps + gridDim.x - 1) / gridDim.x,
                               unsigned(arch::approximate_sqrt(steps * 128.f / Config::depth)));
    return whole <= share + merge_steps ? whole : share;
  }
};

}  // namespace vidrial::nvfp4
