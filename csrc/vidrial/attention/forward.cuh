// Attention forward: a persistent grid, which computes softmax(Q K^T) V in groups of 64 queries.
#pragma once

#include <vidrial/attention/sm80/forward.cuh>
#include <vidrial/attention/sm90/forward.cuh>

namespace vidrial::attention {

template <class Config>
struct Forward : ForwardLayouts<Config> {
  using L = ForwardLayouts<Config>;
  static constexpr int threads = L::Roles::threads;
  static constexpr bool starts_early = true;

  static VIDRIAL_FN void run(typename L::Shared& shared, const typename L::Queries& q,
                             const typename L::Keys& k, const typename L::Values& v,
                             const typename L::Writer::Tensor& out, const Global<float, 3>& lse,
                             const Global<float, 4>& statistics,
                             const typename L::Remainder& remainder, const SinkLogits& sinks,
                             const typename L::Policies& policies,
                             const typename L::Source& source) {
    if (threadIdx.x == 0) {
      q.prefetch_map(), k.prefetch_map(), v.prefetch_map();
      shared.queries().init(warpgroup_threads / warp_threads);
      shared.loaded_keys().init(L::fp8_cache ? L::widening_warps : L::Roles::consumer_warps);
      shared.loaded_values().init(L::fp8_cache ? L::widening_warps : L::Roles::consumer_warps);
      if constexpr (L::fp8_cache) {
        shared.keys().init(L::Roles::consumer_warps, L::widening_warps);
        shared.values().init(L::Roles::consumer_warps, L::widening_warps);
      }
      shared.mask().init(L::Roles::consumer_warps);
      shared.jobs().init(1);
    }
    __syncthreads();
    arch::wait_for_earlier_kernels();

    const typename L::Results results{out, lse, statistics, remainder};
    const auto rows = [&](int group) {
      return ForwardRows<Config>(shared, group, results, policies, {sinks}, source);
    };
    if constexpr (Config::mma_m) {
      multistage_forward<Config>(shared, rows, q, k, v, policies);
    } else {
      WarpSpecializedForward<Config>::run(shared, rows, q, k, v, results, policies, source);
    }
  }
};

}  // namespace vidrial::attention
