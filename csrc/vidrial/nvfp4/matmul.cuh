// The GEMM with NVFP4 weights as its `a`, and the activations on the tensor cores' narrow side.
#pragma once

#include <vidrial/matmul/gemm.cuh>
#include <vidrial/nvfp4/expansion.cuh>

namespace vidrial::nvfp4 {

template <class Config>
struct Operands {
  using T = typename Config::dtype;
  using Task = matmul::Task;
  static constexpr int rows = matmul::Tiles<Config>::rows, depth = Config::depth;
  static constexpr int scale_cols = cute::max(32, depth / block);  // no tile is narrower
  static_assert(depth % 128 == 0 && scale_cols * block % depth == 0);

  using Codes = Tma<const Byte, 2, rows, depth / 2>;
  using Scales = Tma<const Byte, 2, rows, scale_cols>;
  using Activations = Tma<const T, 2, Config::cols, depth>;
  using Sums = Accumulator<Config::cols>;

  struct Stage {
    typename Codes::Tile codes;
    typename Activations::Tile activations;
    typename Scales::Tile scales;

    VIDRIAL_FN const Stage* view() const { return this; }
  };

  const Codes& codes;
  const Scales& scales;
  const Activations& activations;

  static VIDRIAL_FN Operands assemble(const Codes& codes, const Scales& scales,
                                      const Activations& activations) {
    return {codes, scales, activations};
  }

  VIDRIAL_FN void prefetch_maps() const {
    codes.prefetch_map(), scales.prefetch_map(), activations.prefetch_map();
  }

  VIDRIAL_FN void load(Stage& stage, const Task& task, int k, arch::Barrier& done) const {
    const auto [row, col] = task.corner;
    codes.load(stage.codes.view(), {row, k / 2}, done, task.of_a);
    scales.load(stage.scales.view(), {row, k / block / scale_cols * scale_cols}, done);
    activations.load(stage.activations.view(), {col, k}, done);
  }

  // Past K all three tiles hold zeros.
  template <class Reader>
  static VIDRIAL_FN void multiply(Sums& sums, Reader& stages, int warpgroup, Range range) {
    using Expansion = conditional_t<Config::cols <= 16, Shuffled<T>, InOrder<T>>;
    const auto own = [&](auto& tile) {
      return tile.view().template row_group<mma_rows>(warpgroup);
    };
    fill(sums, 0.f);
    for (int k = uniform(range.begin), end = uniform(range.end); k < end; k += depth) {
      stages.wait();
      const Stage& stage = *stages.tile();
      const int first_scale = depth < scale_cols * block ? unsigned(k) / block % scale_cols : 0;
      Expansion::add(sums, own(stage.codes), own(stage.scales), first_scale,
                     stage.activations.view());
      stages.pop();
    }
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<typename Codes::Tile>("codes");
    facts.layout<typename Scales::Tile>("scales");
    facts.layout<typename Activations::Tile>("activations");
  }
};

template <class C>
using Matmul = matmul::Gemm<C, Operands<C>, matmul::ByElements<C, headroom_bits>, matmul::Whole,
                            matmul::StreamKScheduler<C>>;

}  // namespace vidrial::nvfp4
