// All the gradients in one pass over x and d_out. The activation's input is computed again.
#pragma once

#include <vidrial/causal_conv1d/reaches.cuh>
#include <vidrial/causal_conv1d/tiles.cuh>
#include <vidrial/core/reduce.cuh>

namespace vidrial::causal_conv1d {

// A token's d_x needs the gradients of the sums that follow it, so a warp walks backwards. Each
// chunk writes its share of d_weight and d_bias to `parts`: (chunk, tap or bias, channel).
template <class Config>
struct Backward {
  using T = typename Config::dtype;
  using C = Chunk<Config>;
  using F = Filter<Config>;
  static constexpr int threads = C::warps * warp_threads, blocks_per_sm = Config::blocks_per_sm;
  static constexpr int width = F::width, channels = C::channels, halo = C::halo;
  static constexpr bool starts_early = true;

  template <int Tokens>
  struct Inputs {
    Window<Config, Tokens> x;
    Tile<Config, Tokens> d_out;
    StepReaches<Config, Tokens + halo> step;

    template <class R>
    VIDRIAL_FN float d_sum(const F& filter, const R& reach, int c, int t) const {
      const auto back = [&](int k) { return x(c, t - k); };
      const float sum = R::packed ? filter.sum(back, reach.of[t]) : filter.sum(back);
      return reach.masked(t, d_out(c, t) * F::derivative(sum));
    }
  };

  static VIDRIAL_FN void run(Global<const T, 3> x, typename F::Weight weight, typename F::Bias bias,
                             Global<const int8_t, 1> reaches, Global<const T, 3> d_out,
                             Global<T, 3> d_x, Global<float, 3> parts, int chunk_tokens) {
    const C chunk = C::of_warp(x, chunk_tokens);
    arch::wait_for_earlier_kernels();
    if (chunk.batch >= x.size(0) || chunk.channel >= x.size(1)) return;
    const auto own = [&](const auto& tensor) {
      return tensor.matrix(chunk.batch).from(chunk.channel);
    };
    const auto load = [&]<int Tokens>(Int<Tokens>, int token) {
      return Inputs<Tokens>{Window<Config, Tokens>::load(own(x), token),
                            Tile<Config, Tokens>::load(own(d_out), token),
                            StepReaches<Config, Tokens + halo>::load(reaches, x.size(2), token)};
    };
    F filters[channels], totals[channels] = {};
    unroll<channels>(
        [&](int c) { filters[c] = F::of(min(chunk.channel + c, x.size(1) - 1), weight, bias); });

    int start = chunk.begin + round_up(chunk.end - chunk.begin, C::step);
    float later[channels][C::halo_tokens];  // the first d_sums of the step before
    const auto after = load(Int<C::halo_tokens>{}, start);
    const auto its_reach = Reaches<Config, C::halo_tokens>::load(reaches, x.size(2), start);
    unroll<channels * halo>([&](int i) {
      const int c = i % channels, t = i / channels;
      later[c][t] = after.d_sum(filters[c], its_reach, c, t);
    });

    Inputs<C::tokens> next;
    if (Config::double_buffer) next = load(Int<C::tokens>{}, start - C::step + chunk.lane_offset);
#pragma unroll 1
    while ((start -= C::step) >= chunk.begin) {
      const int token = start + chunk.lane_offset;
      const auto in = Config::double_buffer ? next : load(Int<C::tokens>{}, token);
      if (Config::double_buffer && start > chunk.begin)
        next = load(Int<C::tokens>{}, token - C::step);
      chunk.prefetch(own(x), token, -1), chunk.prefetch(own(d_out), token, -1);
      in.step.with_all(reaches, x.size(2), token, [&]<class R>(const R& reach) {
        float d_sums[channels][C::tokens + halo];
        unroll<channels * C::tokens>([&](int i) {
          const int c = i % channels, t = i / channels;
          const float d_sum = d_sums[c][t] = in.d_sum(filters[c], reach, c, t);
          totals[c].bias += d_sum;
          unroll<width>([&](int k) {
            if (k < reach.of[t]) totals[c].taps[k] += d_sum * in.x(c, t - k);
          });
        });
        unroll<channels * halo>([&](int i) {
          const int c = i % channels, t = i / channels;
          d_sums[c][C::tokens + t] = from_next_tile(d_sums[c][t], later[c][t]);
          later[c][t] = d_sums[c][t];
        });
        if (!d_x) return;
        Tile<Config, C::tokens>::of([&](int c, int t) {
          float total = 0;
          unroll<width>([&](int k) {
            if (!R::packed || k < reach.of[t + k]) total += filters[c].taps[k] * d_sums[c][t + k];
          });
          return total;
        }).store(own(d_x), token);
      });
    }

    const auto part = parts.matrix(chunk.batch * chunk.count + chunk.index).from(0, chunk.channel);
    unroll<channels*(width + 1)>([&](int i) {
      const int c = i % channels, row = i / channels;
      float total = row < width ? totals[c].taps[width - 1 - row] : totals[c].bias;
      if constexpr (!C::channels_last) total = sum_lanes(total);
      if (c < part.cols && chunk.lane_offset == 0) part[{row, c}] = total;
    });
  }

 private:
  // With lanes along the tokens, the tile after the last lane's is lane 0's of the step before.
  static VIDRIAL_FN float from_next_tile(float now, float before) {
    if constexpr (C::channels_last) return before;
    else return __shfl_sync(~0u, lane_index() == 0 ? before : now, (lane_index() + 1) % 32);
  }
};

}  // namespace vidrial::causal_conv1d
