// Copies an image or a weight so that its channels are contiguous, and pads those of each group
// with zeros to a multiple of 16 bytes.
#pragma once

#include <vidrial/conv/fast_divmod.cuh>
#include <vidrial/core.cuh>

namespace vidrial::conv {

template <class Config>
struct Pack {
  using T = typename Config::dtype;
  // A warp reads 16 neighbouring pixels of a channel, and writes 32 bytes for each: whole sectors.
  static constexpr int piece = 8, lanes = 2, turns = Config::block_pieces / lanes;
  static constexpr int threads = lanes * Config::block_pixels;
  static constexpr bool starts_early = true;

  // From (N, D, H, W, C) to (groups, N, pixels, channels). If it `flips`, the pixels are reversed.
  // Neighbouring threads take so many `interleaved` images before the next pixel.
  static VIDRIAL_FN void run(Global<const T, 5> from, Global<T, 4, piece> to, Extents pixels,
                             FastDivmod interleaved, FastDivmod pieces_a_group, bool flips) {
    const int groups = to.size(0), channels = from.size(4) / groups, count = pixels.count();
    const int across = ceil_div(groups * pieces_a_group.divisor, Config::block_pieces);
    const auto [block_col, block_row] = unravel(blockIdx.x, across);
    int row = block_row * Config::block_pixels + threadIdx.x / lanes;
    const int image = interleaved.take_from(row);
    Point point = pixels.unravel(row);
    const int pixel = row - point.volume * count;
    point.volume = point.volume * interleaved.divisor + image;
    const T* const source = static_cast<const T*>(from.raw.data) + offset_of(point, from.raw);

    arch::wait_for_earlier_kernels();
    if (point.volume >= from.size(0)) return;
    Fragment<T, RowMajorPartition<1, piece, 1, 1, piece>> values[turns];
    const auto for_each_piece = [&](auto&& f) {
      unroll<turns>([&](int turn) {
        int group = block_col * Config::block_pieces + turn * lanes + threadIdx.x % lanes;
        const int channel = pieces_a_group.take_from(group) * piece;
        if (group < groups) f(values[turn], group, channel);
      });
    };
    for_each_piece([&](auto& own, int group, int channel) {
      const GlobalView<const T, 1> all{source, 1, (group + 1) * channels, 0, from.raw.stride[4]};
      load(own, all.from(0, group * channels + channel));
    });
    for_each_piece([&](auto& own, int group, int channel) {
      store(to.matrix(group, point.volume).from(flips ? count - 1 - pixel : pixel, channel), own);
    });
  }
};

}  // namespace vidrial::conv
