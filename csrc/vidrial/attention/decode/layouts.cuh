// Everything that the decode kernel derives from its config.
#pragma once

#include <vidrial/attention/decode/key_mask.cuh>
#include <vidrial/attention/decode/key_mask_mod.cuh>
#include <vidrial/attention/variants/score_mods.cuh>
#include <vidrial/attention/variants/sinks.cuh>
#include <vidrial/attention/variants/sources.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

template <class Config>
struct DecodeLayouts {
  using T = typename Config::dtype;
  using Roles = WarpRoles<1>;
  static constexpr int key_tile = Config::key_tile;

  using QueryTile = SharedTile<T, mma_rows, round_up(Config::head_size, 32)>;
  using Scores = Accumulator<key_tile>;
  using Output = Accumulator<Config::value_size>;
  using P = typename Scores::Partition;

  // To merge parts, each warp takes a row. An accumulator's few live rows would all be in one warp.
  static constexpr int merged_cols = round_up(Config::value_size, 64);
  using Merged =
      Fragment<float,
               RowMajorPartition<4, merged_cols, 4, warp_threads, merged_cols % 128 ? 2 : 4>>;
  static constexpr int parts_together = merged_cols <= 128 ? 16 : 8;

  using Mask = conditional_t<!cuda::std::is_void_v<typename Config::mask_mod>,
                             KeyMaskMod<typename Config::mask_mod>,
                             conditional_t<Config::masked, KeyMask, NoKeyMask>>;
  using Sink = conditional_t<Config::sinks, Sinks, NoSinks>;
  using Source = SourceOf<Config>;

  // Tensors are (batch, head, position, feature). Shared tiles are padded as in the forward.
  using Queries = Global<const T, 4, Config::aligned_output ? 2 : 1>;
  using Keys = KeyTensor<Config, round_up(Config::head_size, 32)>;
  using Values = KeyTensor<Config, round_up(Config::value_size, 32)>;
  using Outputs = Global<T, 4, Config::aligned_output ? 4 : 1>;
  // (slot, row, column): a part's output before its division, then its running maximum and its
  // total.
  using PartialResults = Global<float, 3, 4>;

  using KeyPipeline = Pipeline<typename Keys::Tile, Config::stages>;
  using ValuePipeline = Pipeline<typename Values::Tile, Config::stages>;

  // Memory delivers most with about 64 KB in flight for each SM. A producer that issues many boxes
  // for a tile is the limit itself, and must not be held up.
  static constexpr bool bound_by_memory = Arch::has_tma && Keys::boxes == 1;
  static constexpr int tiles_in_flight =
      bound_by_memory ? ceil_div(64 << 10, Keys::bytes + Values::bytes) : Config::stages;
  static constexpr bool overlap = bound_by_memory;

  struct Shared {
    QueryTile queries;
    KeyPipeline keys;
    ValuePipeline values;
  };

  static constexpr void describe(Facts& facts) {
    facts.layout<QueryTile>("queries");
    facts.layout<typename Keys::Tile>("keys");
    facts.layout<typename Values::Tile>("values");
    facts.layout<Scores>("scores");
    facts.layout<Output>("output");
    facts.layout<Merged>("merged");
  }
};

}  // namespace vidrial::attention
