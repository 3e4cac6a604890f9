// A depthwise convolution with its bias and epilogue, or, transposed, the gradient of its input.
#pragma once

#include <vidrial/conv/depthwise_tiles.cuh>

namespace vidrial::conv {

template <class Config>
struct Depthwise {
  using T = typename Config::dtype;
  using Tiles = DepthwiseTiles<Config>;
  using Image = typename Tiles::Image;
  struct NoFunction {
    static VIDRIAL_FN NoFunction assemble() { return {}; }
  };
  static constexpr bool fused = !is_same_v<typename Config::function, void>;
  using Function = conditional_t<fused, typename Config::function, NoFunction>;
  static constexpr int threads = Tiles::threads, blocks_per_sm = Config::blocks_per_sm;
  static constexpr bool starts_early = true;

  struct Shared {
    float weights[Tiles::channels][Tiles::taps | 1];  // an odd pitch has no bank conflicts
  };

  // `kept` gets the sums before the function, or is None.
  static VIDRIAL_FN void run(Shared& shared, Image in, Image weight, Global<const T, 1> bias,
                             Global<T, 5> out, Global<T, 5> kept, Tiles tiles, Function function) {
    const int groups = ceil_div(out.size(1), Tiles::channels), count = tiles.count(out);
    const auto [group, part] = unravel(blockIdx.x, groups);
    const int channel = group * Tiles::channels + Tiles::own_channel();
    // With a channel multiplier, an input feeds so many outputs.
    const int multiplier = weight.size(0) / (Tiles::transposed ? out.size(1) : in.size(1));
    const int members = Tiles::transposed && Config::sliced ? multiplier : 1;
    arch::wait_for_earlier_kernels();
    const float start = bias && channel < out.size(1) ? float(bias.row()[{0, channel}]) : 0;
    if constexpr (!Config::sliced) load_weights(shared, weight, group, 1, 0, 0);

    for (int first = part * Tiles::tiles; first < count;
         first += gridDim.x / groups * Tiles::tiles) {
      const int index = first + Tiles::own_tile();
      const bool active = index < count && channel < out.size(1);
      const auto tile = tiles.tile(out, index);
      float sums[Tiles::outputs];
      unroll<Tiles::outputs>([&](int i) { sums[i] = start; });
#pragma unroll 1
      for (int step = 0; step < members * Tiles::slices(weight); ++step) {
        const auto [member, slice] = unravel(step, members);
        if constexpr (Config::sliced) load_weights(shared, weight, group, members, member, slice);
        if (!active) continue;
        const int source = Tiles::transposed ? channel * members + member : channel / multiplier;
        const auto& weights = shared.weights[Tiles::own_channel()];
        tiles.for_each_product(in, source, tile, Tiles::tap_of(weight, slice),
                               [&](int i, int tap, float x) { sums[i] += weights[tap] * x; });
      }
      if (!active) continue;
      if constexpr (fused) {
        if (kept) store(kept, channel, tile, sums);
        // Apart from the stores, so that the function's loads overlap. They are safe at any index.
        Tiles::for_each_output(out, channel, tile, [&](int i, auto at, bool, T*) {
          const unsigned line = (unsigned(tile.batch) * out.size(2) + at[0]) * out.size(3) + at[1];
          sums[i] = function(sums[i], line * out.size(4) + at[2], channel).value;
        });
      }
      store(out, channel, tile, sums);
    }
  }

 private:
  // Through shared memory, for neighbouring channels' weights lie far apart.
  static VIDRIAL_FN void load_weights(Shared& shared, const Image& weight, int group, int members,
                                      int member, int slice) {
    if constexpr (Config::sliced) __syncthreads();
    unroll<ceil_div(Tiles::channels * Tiles::taps, threads)>([&](int round) {
      const auto [tap, own] = unravel(round * threads + threadIdx.x, Tiles::taps);
      const int channel = (group * Tiles::channels + own) * members + member;
      const auto [plane, row, col] = Tiles::tap_of(weight, slice, tap);
      const bool exists = own < Tiles::channels && channel < weight.size(0);
      const float value = Tiles::read(exists, &weight.matrix(channel, 0, plane)[{row, col}]);
      if (own < Tiles::channels) shared.weights[own][tap] = value;
    });
    __syncthreads();
  }

  static VIDRIAL_FN void store(const Global<T, 5>& to, int channel, typename Tiles::Tile tile,
                               const float (&sums)[Tiles::outputs]) {
    Tiles::for_each_output(to, channel, tile, [&](int i, auto, bool inside, T* at) {
      const unsigned short bits = arch::pack<T>(sums[i], 0);
      if (inside) __stcg(reinterpret_cast<unsigned short*>(at), bits);
    });
  }
};

}  // namespace vidrial::conv
