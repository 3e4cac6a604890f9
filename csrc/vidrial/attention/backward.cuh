// Attention backward: one fused pass that finds all three gradients, or one pass for the queries'
// and another for those of the keys and values. Each recomputes the weights, and sums in a fixed
// order, so the result is deterministic.
#pragma once

#include <vidrial/attention/sm80/backward.cuh>
#include <vidrial/attention/sm90/backward.cuh>

namespace vidrial::attention {

template <class Config>
struct Backward : BackwardLayouts<Config> {
  using L = BackwardLayouts<Config>;
  using Scored = typename L::Scored;
  using Valued = typename L::Valued;
  static constexpr int threads = L::Roles::threads;
  static constexpr bool starts_early = true;

  // The gradients have `heads` heads. Each sums over the query heads that it spans, which must
  // share a key head.
  static VIDRIAL_FN void run(
      typename L::Shared& shared, const typename Scored::Resident& resident_scored,
      const typename Valued::Resident& resident_valued, const typename Scored::Streamed& scored,
      const typename Valued::Streamed& valued, const typename L::Statistics::Tensor& statistics,
      const typename Scored::Writer::Tensor& d_scored,
      const typename Valued::Writer::Tensor& d_valued, const Global<float, 4, 2>& d_bias, int heads,
      float gradient_scale, const typename L::Queries::Tensors& d_queries,
      const typename L::Policies& policies) {
    if (threadIdx.x == 0) {
      resident_scored.prefetch_map(), resident_valued.prefetch_map();
      scored.prefetch_map(), valued.prefetch_map();
      constexpr int own_warps = warpgroup_threads / warp_threads;
      shared.resident().init(L::fused ? L::Roles::consumer_warps : own_warps);
      shared.scored().init(L::Roles::consumer_warps);
      shared.valued().init(Config::depth ? own_warps : L::Roles::consumer_warps);
      shared.mask().init(L::Roles::consumer_warps);
      shared.statistics().init(L::Roles::consumer_warps);
      shared.jobs().init(1 + L::statistics_apart + L::fused * Config::warpgroups);
      shared.exchange().init(L::Roles::consumer_warps);
    }
    __syncthreads();
    arch::wait_for_earlier_kernels();

    const typename L::Inputs inputs{resident_scored, resident_valued, scored, valued, statistics};
    const typename L::Results results{d_scored, d_valued, d_bias, gradient_scale, d_queries};
    const auto rows = [&](int group) {
      return BackwardRows<Config>(shared, group, inputs, results, policies);
    };
    if constexpr (Config::mma_m) {
      multistage_backward<Config>(shared, rows, inputs, d_queries, heads, policies);
    } else {
      WarpSpecializedBackward<Config>::run(shared, rows, inputs, results, heads, policies);
    }
  }
};

}  // namespace vidrial::attention
