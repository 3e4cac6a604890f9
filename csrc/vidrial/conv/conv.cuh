// Dense and grouped convolutions as implicit GEMMs, with one product for each group.
#pragma once

#include <vidrial/conv/epilogues.cuh>
#include <vidrial/conv/operands.cuh>
#include <vidrial/matmul/matmul.cuh>

namespace vidrial::conv {

// What the GEMM's policies ask of a config.
template <class C, bool Transposed>
struct Settings : C {
  static constexpr bool transposed_a = Transposed, transposed_b = Transposed;
};

// As the main loop and the scheduler see a tile of ShiftedTiles.
template <class C>
struct Scheduled : C {
  static constexpr int cols = C::mma_m * C::cols;
  static constexpr int depth = C::depth * (C::multistage ? 1 : C::halo + 1);
};

// The sizes of each group's product, in whole tiles and steps where TMA pads them with zeros.
template <class C>
struct Products : matmul::Whole {
  static VIDRIAL_FN Products assemble(int groups, int rows, int cols, int taps, int channels) {
    if constexpr (C::multistage || C::transposed_a)
      return {{{groups, rows, cols, taps * channels}}};
    return {{{groups, ceil_div(rows, C::mma_m * mma_rows) * mma_rows,
              round_up(cols, C::cols) * C::mma_m, taps * round_up(channels, C::depth)}}};
  }
};

// The tasks write all of the output.
template <class Config, class C>
VIDRIAL_FN void write_the_rest(const auto& /*epilogue*/, const Products<C>&, Worker) {}

// K is split where the grid has twice as many blocks as there are tiles. With more warps, fewer
// parts fit the registers at once.
template <class Tile>
struct Scheduler : matmul::SplitKScheduler<Tile, true> {
  static constexpr int parts_together = Tile::multistage ? 2 : Tile::warpgroups > 2 ? 4 : 8;
};

template <class Tile, class Operands, class Epilogue, class C>
using ImplicitGemm = matmul::GemmFor<Tile, Operands, Epilogue, Products<C>, Scheduler<Tile>>;

template <class C>
using WithBias = ChannelBias<C, matmul::MaybeFused<C, ByPixels<C>>>;

// (windows) x (output channels). The input's gradient is such a convolution too.
template <class Config, class C = Settings<Config, false>>
using Convolution =
    ImplicitGemm<Scheduled<C>, conditional_t<C::multistage, GatheredTiles<C>, ShiftedTiles<C>>,
                 ByRowGroups<C, WithBias<C>>, C>;

// (taps and input channels) x (output channels), summed over the windows.
template <class Config, class C = Settings<Config, true>>
using WeightGradient =
    ImplicitGemm<C, conditional_t<C::multistage, GatheredTiles<C>, TransposedTiles<C>>, ByPixels<C>,
                 C>;

}  // namespace vidrial::conv
