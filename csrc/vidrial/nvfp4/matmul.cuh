// The GEMM with NVFP4 weights as its `a`. Each thread expands the codes that the tensor cores want
// from it, so the weights exist in 16 bits only in registers, and need no repacking.
#pragma once

#include <vidrial/matmul/gemm.cuh>
#include <vidrial/nvfp4/format.cuh>

namespace vidrial::nvfp4 {

// Expanded weights are exact, but 2^7 too small: the largest scale must fit T times its code_unit.
inline constexpr int headroom_bits = 7;

template <class Config>
struct Operands {
  using T = typename Config::dtype;
  using Task = matmul::Task;
  static constexpr int rows = matmul::Tiles<Config>::rows, depth = Config::depth;
  static constexpr int scale_cols = 32;  // the narrowest tile, which may serve several steps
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

  VIDRIAL_FN void prefetch(const Task& task, int k) const {
    codes.prefetch({task.corner.row, k / 2});
    scales.prefetch({task.corner.row, k / block / scale_cols * scale_cols});
  }

  VIDRIAL_FN void load(Stage& stage, const Task& task, int k, arch::Barrier& done) const {
    const auto [row, col] = task.corner;
    codes.load(stage.codes.view(), {row, k / 2}, done, Config::once ? Reuse::never : Reuse::likely);
    scales.load(stage.scales.view(), {row, k / block / scale_cols * scale_cols}, done);
    activations.load(stage.activations.view(), {col, k}, done);
  }

  // Past K all three tiles hold zeros.
  template <class Reader>
  static VIDRIAL_FN void multiply(Sums& sums, Reader& stages, int warpgroup, Range range) {
    const int begin = uniform(range.begin), end = uniform(range.end);
    fill(sums, 0.f);
    for (int k = begin; k < end; k += depth) {
      stages.wait();
      const Stage& stage = *stages.tile();
      const auto codes = stage.codes.view().template row_group<mma_rows>(warpgroup);
      const auto scales = stage.scales.view().template row_group<mma_rows>(warpgroup);
      PerRow<uint32_t, P> factors;
      unroll<depth / P::cols>([&](int group) {
        const int col = group * P::cols;
        if (col % 128 == 0) factors = own_scales(scales, unsigned(k + col) / block % scale_cols);
        auto weights = expand(codes, col, factors);
        const auto activations = stage.activations.view().template col_group<P::cols>(group);
        if constexpr (Config::by_warps) {
          gemm_add_stack<1>([&](int) -> auto& { return sums; },
                            [&](int) -> auto& { return weights; }, activations);
        } else {
          gemm_add(sums, weights, activations);
          gemm_wait<1>(sums);
        }
      });
      if constexpr (Config::by_warps) stages.pop();
      else gemm_wait(sums), stages.pop_unfenced();
    }
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<typename Codes::Tile>("codes");
    facts.layout<typename Scales::Tile>("scales");
    facts.layout<typename Activations::Tile>("activations");
  }

 private:
  using Weights = MmaFragment<T, 64>;
  using P = typename Weights::Partition;
  using Pair = conditional_t<is_same_v<T, bfloat16>, __nv_bfloat162, __half2>;

  template <class Word, class View>
  static VIDRIAL_FN Word read(View view, Element row, int col) {
    const uint32_t at =
        view.origin + View{0}.address(place_of<P>(row).row, col / 16 * 16) + col % 16;
    return *static_cast<const Word*>(__cvta_shared_to_generic(at));
  }

  // The four lanes that share a row each convert two of its next eight scales.
  template <class View>
  static VIDRIAL_FN PerRow<uint32_t, P> own_scales(View scales, int first) {
    constexpr float unit = code_unit<T> / (1 << headroom_bits);
    PerRow<uint32_t, P> pairs;
    for_each_row<P>([&](Element e) {
      const float2 two = two_scales(read<unsigned short>(scales, e, first + P::origin().col));
      pairs[e] = arch::pack<T>(two.x * unit, two.y * unit);
    });
    return pairs;
  }

  // Each word of codes has one byte for each of those lanes.
  template <class View>
  static VIDRIAL_FN Weights expand(View codes, int col, const PerRow<uint32_t, P>& factors) {
    const uint32_t own_byte = 0x4440 + P::origin().col / 2;
    Weights weights;
    for_each_row<P>([&](Element row) {
      unroll<P::cols / 32>([&](int piece) {
        const auto [words] = read<detail::Vector<Byte, 16>>(codes, row, col / 2 + 16 * piece);
        const Byte* bytes = static_cast<const Byte*>(__cvta_shared_to_generic(
            codes.origin + View{0}.address(place_of<P>(row).row, col / 2 + 16 * piece) +
            P::origin().col / 2));
        const uint32_t two = __shfl_sync(~0u, factors[row], col / 32 + piece, 4);
        unroll<4>([&](int i) {
          const uint32_t pair =
              two_codes<T>(Config::bytes ? bytes[4 * i] : __byte_perm(words[i], 0, own_byte));
          weights.words()[(4 * piece + i) * P::slots + row.slot] =
              times(pair, arch::repeat_half(two, i / 2));
        });
      });
    });
    return weights;
  }

  static VIDRIAL_FN uint32_t times(uint32_t a, uint32_t b) {
    const Pair product = __hmul2(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
    return reinterpret_cast<const uint32_t&>(product);
  }
};

template <class C>
using Matmul = matmul::Gemm<C, Operands<C>, matmul::ByElements<C, headroom_bits>, matmul::Whole,
                            conditional_t<C::split, matmul::EndToEnd<C>, matmul::InTurns<C, false>>,
                            C::early_steps>;

}  // namespace vidrial::nvfp4
