// Everything that the decode kernel derives from its config.
#pragma once

#include <vidrial/attention/decode/fp8_warps.cuh>
#include <vidrial/attention/decode/key_mask.cuh>
#include <vidrial/attention/decode/key_mask_mod.cuh>
#include <vidrial/attention/decode/weight_exchange.cuh>
#include <vidrial/attention/variants/score_mods.cuh>
#include <vidrial/attention/variants/sinks.cuh>
#include <vidrial/attention/variants/sources.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

template <class Config>
struct DecodeLayouts {
  using T = typename Config::dtype;
  static constexpr int key_tile = Config::key_tile;

  // A warpgroup has registers for so many of the output's columns.
  static constexpr int most_cols = is_half<T> ? 256 : 128;
  static constexpr int warpgroups = ceil_div(Config::value_size, most_cols);
  static constexpr int output_cols = Config::value_size / warpgroups;
  static constexpr bool wide = Config::head_size > most_cols || warpgroups > 1;
  using Roles = WarpRoles<warpgroups, Config::page_rows == 1 ? 56 : 40>;
  static constexpr bool few_registers = warpgroups > 1 && !Roles::trades_registers;

  // An FP8 cache is widened either by each warp for itself, or in shared memory for all.
  using Warps = Fp8Warps<Config::head_size, Config::value_size>;
  static constexpr bool by_warps = Config::by_warps, widens = has_fp8_cache<Config> && !by_warps;

  // Such warps keep their queries in registers, and use this memory to combine their results.
  using QueryTile = conditional_t<by_warps, typename Warps::Shared,
                                  SharedTile<T, mma_rows, round_up(Config::head_size, 32)>>;
  // Wide queries come in parts, which the warpgroups load by turns.
  using QueryPart =
      Fragment<T, conditional_t<by_warps, typename Warps::Queries,
                                conditional_t<wide, WidePartition<mma_rows, 64>,
                                              MmaPartition<mma_rows, Config::head_size>>>>;
  using Scores = conditional_t<by_warps, typename Warps::Scores, Accumulator<key_tile>>;
  using Output = conditional_t<by_warps, typename Warps::Output, Accumulator<output_cols>>;
  using P = typename Scores::Partition;

  // To merge parts, each warp takes a row. An accumulator's few live rows would all be in one warp.
  // Wide heads have more rows, and so a warp takes four.
  static constexpr int merge_lanes = wide ? 8 : warp_threads;
  static constexpr int merged_rows = warpgroup_threads / merge_lanes;
  static constexpr int merged_cols = round_up(output_cols, 64);
  using Merged =
      Fragment<float, RowMajorPartition<merged_rows, merged_cols, merged_rows, merge_lanes,
                                        merged_cols % (4 * merge_lanes) ? 2 : 4>>;
  static constexpr int parts_together = few_registers ? 2 : wide ? 4 : merged_cols <= 128 ? 16 : 8;

  using Mask = conditional_t<!cuda::std::is_void_v<typename Config::mask_mod>,
                             KeyMaskMod<typename Config::mask_mod, key_tile>,
                             conditional_t<Config::masked, KeyMask, NoKeyMask>>;
  using Sink = conditional_t<Config::sinks, Sinks, NoSinks>;
  using Source = SourceOf<Config>;

  // Tensors are (batch, head, position, feature). Shared tiles are padded as in the forward.
  using Queries = Global<const T, 4, !Config::aligned_output ? 1 : wide ? 16 / sizeof(T) : 2>;
  using Keys = KeyTensor<Config, round_up(Config::head_size, 32)>;
  // Latent values are the keys' first columns. They have no tensor, and no pipeline of their own.
  using Values = conditional_t<Config::latent, Global<const T, 4>,
                               KeyTensor<Config, round_up(Config::value_size, 32)>>;
  template <class Tensor>
  using TileOf = conditional_t<widens, WideTile<Config, Tensor>, typename Tensor::Tile>;
  using KeyTile = TileOf<Keys>;
  using ValueTile = TileOf<conditional_t<Config::latent, Keys, Values>>;
  using Outputs = Global<T, 4, Config::aligned_output ? 4 : 1>;
  // (slot, row, column): a part's output before its division, then its running maximum and its
  // total.
  using PartialResults = Global<float, 3, 4>;

  // Of an FP8 cache, Config::stages counts the tiles that are yet to be widened.
  static constexpr int stages = !widens ? Config::stages : Arch::has_tma ? 2 : 1;
  using KeyPipeline = Pipeline<KeyTile, stages>;
  using ValuePipeline = Pipeline<ValueTile, stages>;
  using NarrowKeys = NarrowPipeline<widens, Keys, Config::stages>;
  using NarrowValues = NarrowPipeline<widens && !Config::latent,
                                      conditional_t<Config::latent, Keys, Values>, Config::stages>;

  // Memory delivers most with about 64 KB in flight for each SM. A producer that issues many boxes
  // for a tile is the limit itself, and must not be held up.
  static constexpr bool bound_by_memory = Arch::has_tma && Keys::boxes == 1;
  static constexpr int step_bytes =
      Keys::bytes + (Config::latent ? 0 : sizeof(ValueTile) / (1 + widens));
  static constexpr int tiles_in_flight =
      bound_by_memory ? ceil_div(64 << 10, step_bytes) : Config::stages;
  // It holds two stages of latents, and so needs a third to load into.
  static constexpr bool overlap =
      bound_by_memory && is_half<T> && warpgroups == 1 && (!Config::latent || stages > 2);

  using Exchange = conditional_t<Config::share_weights, WeightExchange<T, key_tile>, NoExchange>;

  struct Shared
      : Parts<QueryTile, KeyPipeline, conditional_t<Config::latent, NoPipeline, ValuePipeline>,
              typename Exchange::Shared, NarrowKeys, NarrowValues> {
    VIDRIAL_FN auto& queries() { return this->template part<0>(); }
    VIDRIAL_FN auto& keys() { return this->template part<1>(); }
    VIDRIAL_FN auto& values() { return this->template part<Config::latent ? 1 : 2>(); }
    VIDRIAL_FN auto& exchange() { return this->template part<3>(); }
    // Those that the producer fills.
    VIDRIAL_FN auto& loaded_keys() { return this->template part<widens ? 4 : 1>(); }
    VIDRIAL_FN auto& loaded_values() { return this->template part<widens ? 5 : 2>(); }
  };

  static constexpr void describe(Facts& facts) {
    facts.layout<conditional_t<by_warps, QueryPart, QueryTile>>("queries");
    facts.layout<typename Keys::Tile>("keys");
    facts.layout<ValueTile>("values");
    facts.layout<Scores>("scores");
    facts.layout<Output>("output");
    facts.layout<Merged>("merged");
  }
};

}  // namespace vidrial::attention
