// A causal depthwise convolution along the tokens, with its bias and activation.
#pragma once

#include <vidrial/causal_conv1d/reaches.cuh>
#include <vidrial/causal_conv1d/tiles.cuh>

namespace vidrial::causal_conv1d {

template <class Config>
struct Forward {
  using T = typename Config::dtype;
  using C = Chunk<Config>;
  using F = Filter<Config>;
  static constexpr int threads = C::warps * warp_threads, blocks_per_sm = Config::blocks_per_sm;
  static constexpr bool starts_early = true;

  static VIDRIAL_FN void run(Global<const T, 3> x, typename F::Weight weight, typename F::Bias bias,
                             AllReaches reaches, Global<T, 3> out, int chunk_tokens) {
    const C chunk = C::of_warp(x, chunk_tokens);
    arch::wait_for_earlier_kernels();
    if (chunk.batch >= x.size(0) || chunk.channel >= x.size(1)) return;
    const auto from = x.matrix(chunk.batch).from(chunk.channel);
    const auto to = out.matrix(chunk.batch).from(chunk.channel);
    F filters[C::channels];
    unroll<C::channels>(
        [&](int c) { filters[c] = F::of(min(chunk.channel + c, x.size(1) - 1), weight, bias); });

#pragma unroll 1
    for (int token = chunk.begin + chunk.lane_offset; token < chunk.end; token += C::step) {
      const auto window = Window<Config, C::tokens>::load(from, token);
      chunk.prefetch(from, token, 1);
      const auto step = StepReaches<Config>::load(reaches, x.size(2), token - chunk.lane_offset);
      step.with_all(reaches, x.size(2), token, [&]<class R>(const R& reach) {
        Tile<Config, C::tokens>::of([&](int c, int t) {
          const auto back = [&](int k) { return window(c, t - k); };
          if constexpr (!R::packed) return F::activate(filters[c].sum(back));
          else return reach.masked(t, F::activate(filters[c].sum(back, reach.of[t])));
        }).store(to, token);
      });
    }
  }
};

}  // namespace vidrial::causal_conv1d
