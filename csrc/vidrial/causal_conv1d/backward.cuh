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

    // Adds one channel's terms to its `totals`, and to the d_x of the halo's tokens and the tile's.
    // Token by token, so that each mask is soon done with.
    template <class R>
    VIDRIAL_FN void scatter(int c, const F& filter, const R& reach, F& totals, float* d_x) const {
      unroll<Tokens>([&](int t) {
        const auto back = [&](int k) { return x(c, t - k); };
        const float sum = R::packed ? filter.sum(back, reach.of[t]) : filter.sum(back);
        const float d_sum = reach.masked(t, d_out(c, t) * F::derivative(sum));
        totals.bias += d_sum;
        unroll<width>([&](int k) {
          if (k < reach.of[t]) totals.taps[k] += d_sum * back(k);
          if (!R::packed || k < reach.of[t]) d_x[halo + t - k] += d_sum * filter.taps[k];
        });
      });
    }
  };

  struct Step : Inputs<C::tokens> {
    StepReaches<Config> reaches;
  };

  static VIDRIAL_FN void run(Global<const T, 3> x, typename F::Weight weight, typename F::Bias bias,
                             AllReaches reaches, Global<const T, 3> d_out, Global<T, 3> d_x,
                             Global<float, 3> parts, int chunk_tokens) {
    const C chunk = C::of_warp(x, chunk_tokens);
    arch::wait_for_earlier_kernels();
    if (chunk.batch >= x.size(0) || chunk.channel >= x.size(1)) return;
    const auto own = [&](const auto& tensor) {
      return tensor.matrix(chunk.batch).from(chunk.channel);
    };
    const auto load = [&]<int Tokens>(Int<Tokens>, int token) {
      return Inputs<Tokens>{Window<Config, Tokens>::load(own(x), token),
                            Tile<Config, Tokens>::load(own(d_out), token)};
    };
    const auto load_step = [&](int start) {
      return Step{load(Int<C::tokens>{}, start + chunk.lane_offset),
                  StepReaches<Config>::load(reaches, x.size(2), start)};
    };
    F filters[channels], totals[channels] = {};
    unroll<channels>(
        [&](int c) { filters[c] = F::of(min(chunk.channel + c, x.size(1) - 1), weight, bias); });

    int start = chunk.begin + round_up(chunk.end - chunk.begin, C::step);
    float carried[channels][C::halo_tokens];  // what the step before gave to its halo's d_x
    const auto after = load(Int<C::halo_tokens>{}, start);
    const auto its_reach = Reaches<Config, C::halo_tokens>::load(reaches, x.size(2), start);
    unroll<channels>([&](int c) {
      F unused = {};
      float sums[halo + C::halo_tokens] = {};
      after.scatter(c, filters[c], its_reach, unused, sums);
      unroll<halo>([&](int t) { carried[c][t] = sums[t]; });
    });

    Step next;
    if (Config::double_buffer) next = load_step(start - C::step);
#pragma unroll 1
    while ((start -= C::step) >= chunk.begin) {
      const int token = start + chunk.lane_offset;
      const Step in = Config::double_buffer ? next : load_step(start);
      if (Config::double_buffer && start > chunk.begin) next = load_step(start - C::step);
      chunk.prefetch(own(x), token, -1), chunk.prefetch(own(d_out), token, -1);
      Tile<Config, C::tokens> tile;
      in.reaches.with_all(reaches, x.size(2), token, [&](const auto& reach) {
        float sums[channels][halo + C::tokens] = {};
        unroll<channels>([&](int c) {
          in.scatter(c, filters[c], reach, totals[c], sums[c]);
          unroll<halo>([&](int t) {
            sums[c][C::tokens + t] += from_next_tile(sums[c][t], carried[c][t]);
            carried[c][t] = sums[c][t];
          });
        });
        tile = tile.of([&](int c, int t) { return sums[c][halo + t]; });
      });
      if (d_x) tile.store(own(d_x), token);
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
