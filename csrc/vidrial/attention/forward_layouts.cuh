// Everything that the forward kernel derives from its config.
#pragma once

#include <vidrial/attention/fp8/source.cuh>
#include <vidrial/attention/variants/sinks.cuh>
#include <vidrial/attention/variants/sources.cuh>
#include <vidrial/attention/variants/variants.cuh>

namespace vidrial::attention {

template <class Config>
struct ForwardLayouts {
  using T = typename Config::dtype;
  static constexpr bool quantized = is_quantized<Config>;
  using Operand = OperandType<Config>;
  // Masks and ragged sequences take the producer more registers.
  using Roles = RolesOf<Config, Config::masked || Config::ragged ? 32 : 24>;
  static constexpr int query_tile = Config::warpgroups * mma_rows, key_tile = Config::key_tile;

  using QueryFragment = MmaFragment<Operand, Config::head_size>;
  using Scores = Accumulator<key_tile>;
  using Weights = MmaFragment<Operand, key_tile>;
  using Head = HeadSplit<Config, Config::head_size>;
  using Value = HeadSplit<Config, Config::value_size>;
  using Output = Accumulator<Value::slice_cols>;
  using P = typename Scores::Partition;

  using Policies = Variants<Config, query_tile, key_tile, false, Roles::loading_warps>;
  using Mask = typename Policies::Mask;
  using Sink = conditional_t<Config::sinks, Sinks, NoSinks>;
  using Source = conditional_t<quantized, QuantizedBlocks, SourceOf<Config>>;

  // Tensors are (batch, head, position, feature), but for quantised blocks.
  using Queries =
      MaybeRaggedTma<Config::ragged, const T, 4, mma_rows, Head::chunk_cols, Roles::loading_warps>;
  using Keys = conditional_t<quantized, Tma<const int8_t, 4, key_tile, Config::head_size>,
                             KeyTensor<Config, Head::chunk_cols, Roles::loading_warps>>;
  using Values = conditional_t<quantized, Tma<const float8_e4m3, 4, value_rows, key_tile>,
                               KeyTensor<Config, Value::chunk_cols, Roles::loading_warps>>;
  using Writer =
      conditional_t<Config::staged_output,
                    StagedOutput<T, 4, Config::value_size, Config::warpgroups, Config::ragged>,
                    DirectOutput<T, 4, Value::slice_cols, Config::aligned_output>>;

  using Remainder = Global<int8_t, 4, Config::aligned_output ? 8 : 1>;

  struct Results {
    const typename Writer::Tensor& out;
    const Global<float, 3>& lse;         // or None
    const Global<float, 4>& statistics;  // None unless a backward follows, as is the next
    const Remainder& remainder;
  };

  using QueryPipeline =
      PipelineFor<Roles::loading_warps, typename Queries::Tile,
                  Config::warpgroups * Config::query_stages, typename Policies::Assignment>;
  using KeyPipeline = PipelineFor<Roles::loading_warps, StreamedTile<Config, key_tile, Keys>,
                                  Config::stages, conditional_t<quantized, ScaledStep, Step>>;
  using ValuePipeline =
      conditional_t<Config::depth != 0, NoPipeline,
                    PipelineFor<Roles::loading_warps, WideTile<Config, Values>, Config::stages,
                                conditional_t<quantized, float, NoMetadata>>>;

  // A step is long enough to load the next tile in, unless that is a small chunk.
  static constexpr bool fp8_cache = has_fp8_cache<Config>;
  static constexpr int widening_warps = spare_warps - 1;
  using NarrowKeys = NarrowPipeline<fp8_cache, Keys, Config::depth ? Config::stages : 1, Step>;
  using NarrowValues = NarrowPipeline<fp8_cache && !Config::depth, Values, 1>;

  struct Shared
      : Parts<QueryPipeline, KeyPipeline, typename Policies::Scheduler::Shared, ValuePipeline,
              typename Mask::Shared, typename Writer::Shared, NarrowKeys, NarrowValues> {
    VIDRIAL_FN auto& queries() { return this->template part<0>(); }
    VIDRIAL_FN auto& keys() { return this->template part<1>(); }
    VIDRIAL_FN auto& jobs() { return this->template part<2>(); }
    VIDRIAL_FN auto& values() { return this->template part<3>(); }
    VIDRIAL_FN auto& mask() { return this->template part<4>(); }
    VIDRIAL_FN auto& outputs() { return this->template part<5>(); }
    // Those that the producer fills.
    VIDRIAL_FN auto& loaded_keys() { return this->template part<fp8_cache ? 6 : 1>(); }
    VIDRIAL_FN auto& loaded_values() { return this->template part<fp8_cache ? 7 : 3>(); }
  };

  static constexpr void describe(Facts& facts) {
    facts.number("query tile", query_tile);
    facts.number("consumer registers", Roles::trades_registers ? Roles::consumer_registers : 255);
    facts.number("query pipeline bytes", sizeof(QueryPipeline));
    facts.number("key pipeline bytes", sizeof(KeyPipeline));
    facts.number("value pipeline bytes", sizeof(ValuePipeline));
    facts.layout<typename Queries::Tile>("queries");
    facts.layout<typename Keys::Tile>("keys");
    facts.layout<typename Values::Tile>("values");
    if constexpr (Config::staged_output) facts.layout<typename Writer::Tile>("staged output");
    if constexpr (Config::queries_in_registers) facts.layout<QueryFragment>("resident queries");
    facts.layout<Scores>("scores");
    facts.layout<Weights>("weights");
    facts.layout<Output>("output");
  }
};

}  // namespace vidrial::attention
