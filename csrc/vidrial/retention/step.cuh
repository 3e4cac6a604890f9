// The decode step. Blocks share a state's slabs, and the last to finish writes the group's output.
#pragma once

#include <vidrial/retention/state_pass.cuh>

namespace vidrial::retention {

template <class Config>
struct Step {
  using T = typename Config::dtype;
  // Wide accesses reach a fifth more bandwidth, but their sums take four times the shared memory.
  using Pass = StatePass<Config, Config::group, 1, (Config::group <= 8 ? 4 : 1)>;
  using Shared = typename Pass::Shared;
  static constexpr int threads = Pass::threads, blocks_per_sm = 2, group = Config::group;

  // Tokens are (batch, head, size), and `partial` (batch and key head, part, member, column).
  static VIDRIAL_FN void run(Shared& shared, Global<const T, 3> q, Global<const T, 3> k,
                             Global<const T, 3> v, Global<const float, 2> log_g,
                             Global<float, 4> state, Global<T, 3> out, Global<float, 4> partial,
                             Counters counters) {
    const int parts = partial.size(1);
    const auto [part, index] = unravel(blockIdx.x, parts);
    const auto [head, batch] = unravel(index, k.size(1));
    const Counter counter(counters, index, parts);
    const bool counts = threadIdx.x == threads - 1;
    if (counts) counter.open();
    __syncwarp();  // or the pass spills

    Pass walk{shared};
    const float decay = log_g ? expf(log_g.row(batch)[{0, head}]) : 1;
    walk.load_tokens(q.matrix(batch).from(head * group), 0, group);
    walk.load_tokens(k.matrix(batch).from(head), group, 1);
    walk.load_values(v.matrix(batch).from(head), [](int) { return 1; });
    walk.walk(state.matrix(batch, head), decay, part, parts);
    walk.for_each_sum([&](int member, int column, float sum) {
      partial.matrix(index, part)[{member, column}] = sum;
    });
    if (__syncthreads_or(counts && counter.arrive())) {
      // Found anew, for the pass has no register to keep them in.
      const auto [head, batch] = unravel(uniform(index), k.size(1));
      finish(shared, partial, index, decay, out.matrix(batch).from(head * group));
    }
  }

 private:
  // The token's own weight is squared directly, so it is exact however small it is.
  static VIDRIAL_FN void finish(const Shared& shared, const Global<float, 4>& partial, int index,
                                float decay, GlobalView<T, 1> out) {
    constexpr int pieces = Config::value_size / warp_threads;
#pragma unroll 1
    for (int task = warp_index(); task < group * pieces; task += threads / warp_threads) {
      const int member = task / pieces, column = task % pieces * warp_threads + lane_index();
      float score = 0, numerator = 0, denominator = 0;
      for (int i = lane_index(); i < Pass::size; i += warp_threads) {
        score += float(shared.tokens[member][i]) * float(shared.tokens[group][i]);
      }
#pragma unroll 8
      for (int part = 0; part < partial.size(1); ++part) {
        numerator += partial.matrix(index, part)[{member, column}];
        denominator += partial.matrix(index, part)[{member, Config::value_size}];
      }
      score = sum_lanes(score);
      const float past = denominator <= 0 ? 0 : decay, weight = score * score;
      const float total = past * denominator + weight;
      const float sum = past * numerator + weight * shared.values[0][column];
      out[{member, column}] = total == 0 ? 0 : sum / total;
    }
  }
};

}  // namespace vidrial::retention
