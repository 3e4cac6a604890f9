// Everything that the forward kernel derives from its config.
#pragma once

#include <vidrial/attention/band.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

// The 64 queries that a warpgroup works on. The producer sends it along with them.
struct Work {
  int batch, head, row;
  int key_tiles;  // 0 when the block has no more work
};

template <class Config>
struct ForwardLayouts {
  using T = typename Config::dtype;
  using Band = conditional_t<Config::causal, CausalBand, FullBand>;
  using Schedule = conditional_t<Config::balanced, BalancedSchedule, InOrderSchedule>;
  using Team = Roles<Config::warpgroups>;
  static constexpr int query_tile = Config::warpgroups * mma_rows, key_tile = Config::key_tile;

  // Shared tiles are padded to rows of 64 bytes, the least that TMA moves at full speed.
  // The products skip that padding.
  static constexpr int head_cols = round_up(Config::head_size, 32);
  static constexpr int value_cols = round_up(Config::value_size, 32);

  // Tensors are (batch, head, position, feature).
  using Queries = Tma<const T, 4, mma_rows, head_cols>;
  using Keys = Tma<const T, 4, key_tile, head_cols>;
  using Values = Tma<const T, 4, key_tile, value_cols>;
  static constexpr int warp_rows = 16;
  using Outputs = conditional_t<Config::staged_output, Tma<T, 4, warp_rows, value_cols>,
                                Global<T, 4, Config::aligned_output ? 8 : 1>>;
  using LogSumExps = Global<float, 3>;

  using QueryRing = Ring<typename Queries::Tile, Config::warpgroups * Config::query_stages, Work>;
  using KeyRing = Ring<typename Keys::Tile, Config::stages>;
  using ValueRing = Ring<typename Values::Tile, Config::stages>;
  using OutputTile = SharedTile<T, mma_rows, value_cols>;
  struct Absent {};

  struct Shared {
    QueryRing queries;
    KeyRing keys;
    ValueRing values;
    [[no_unique_address]] conditional_t<Config::staged_output, OutputTile[Config::warpgroups],
                                        Absent> outputs;
  };

  using QueryFragment = MmaFragment<T, Config::head_size>;
  using Scores = Accumulator<key_tile>;
  using Weights = MmaFragment<T, key_tile>;
  using Output = Accumulator<Config::value_size>;

  static constexpr void describe(Facts& facts) {
    facts.number("query tile", query_tile);
    facts.number("consumer registers", Team::trades_registers ? Team::consumer_registers : 255);
    facts.number("query ring bytes", sizeof(QueryRing));
    facts.number("key ring bytes", sizeof(KeyRing));
    facts.number("value ring bytes", sizeof(ValueRing));
    facts.layout<typename Queries::Tile>("queries");
    facts.layout<typename Keys::Tile>("keys");
    facts.layout<typename Values::Tile>("values");
    if constexpr (Config::staged_output) facts.layout<OutputTile>("staged output");
    if constexpr (Config::queries_in_registers) facts.layout<QueryFragment>("held queries");
    facts.layout<Scores>("scores");
    facts.layout<Weights>("weights");
    facts.layout<Output>("output");
  }
};

}  // namespace vidrial::attention
