// The gradients of a depthwise convolution's weight and bias, in parts for DepthwiseSums to add.
#pragma once

#include <vidrial/conv/depthwise_tiles.cuh>

namespace vidrial::conv {

// A block sums one slice of the filter over a fixed share of its channels' tiles. `parts` is
// (part, tap or bias, channel), and `weight` gives only its shape.
template <class Config>
struct DepthwiseWeightGradient {
  using T = typename Config::dtype;
  using Tiles = DepthwiseTiles<Config>;
  using Image = typename Tiles::Image;
  static constexpr int threads = Tiles::threads, blocks_per_sm = Config::blocks_per_sm;
  static constexpr int taps = Tiles::taps, channels = Tiles::channels;
  static constexpr bool starts_early = true;

  struct Shared {
    float totals[taps + 1][Tiles::tiles + 1][channels];  // padded against bank conflicts
  };

  static VIDRIAL_FN void run(Shared& shared, Image in, Image weight, Image d_out,
                             Global<float, 3> parts, Tiles tiles) {
    const auto [group, slice, part] =
        unravel(blockIdx.x, ceil_div(d_out.size(1), channels), Tiles::slices(weight));
    const int channel = group * channels + Tiles::own_channel();
    const int source = channel / (d_out.size(1) / in.size(1));
    const int count = channel < d_out.size(1) ? tiles.count(d_out) : 0;
    arch::wait_for_earlier_kernels();

    float totals[taps + 1] = {};
    for (int index = part * Tiles::tiles + Tiles::own_tile(); index < count;
         index += parts.size(0) * Tiles::tiles) {
      const auto tile = tiles.tile(d_out, index);
      float d_sums[Tiles::outputs];
      Tiles::for_each_output(d_out, channel, tile, [&](int i, auto, bool inside, const T* at) {
        d_sums[i] = Tiles::read(inside, at);
      });
      tiles.for_each_product(in, source, tile, Tiles::tap_of(weight, slice),
                             [&](int i, int tap, float x) { totals[tap] += d_sums[i] * x; });
      unroll<Tiles::outputs>([&](int i) { totals[taps] += d_sums[i]; });
    }

    unroll<taps + 1>([&](int tap) {
      shared.totals[tap][Tiles::own_tile()][Tiles::own_channel()] = totals[tap];
    });
    __syncthreads();
    const auto to = parts.matrix(part).from(0, group * channels);
    for (int i = threadIdx.x; i < (taps + (slice == 0)) * channels; i += threads) {
      const auto [own, tap] = unravel(i, channels);
      const auto [plane, row, col] = Tiles::tap_of(weight, slice, tap);
      const int in_filter = (plane * weight.size(3) + row) * weight.size(4) + col;
      float total = 0;
      unroll<Tiles::tiles>([&](int tile) { total += shared.totals[tap][tile][own]; });
      if (own < to.cols) to[{tap < taps ? in_filter : to.rows - 1, own}] = total;
    }
  }
};

}  // namespace vidrial::conv
