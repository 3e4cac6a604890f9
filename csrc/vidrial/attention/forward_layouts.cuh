// Everything that the forward kernel derives from its config.
#pragma once

#include <vidrial/attention/variants/sinks.cuh>
#include <vidrial/attention/variants/sources.cuh>
#include <vidrial/attention/variants/variants.cuh>

namespace vidrial::attention {

template <class Config>
struct ForwardLayouts {
  using T = typename Config::dtype;
  // Masks and ragged sequences take the producer more registers.
  using Roles = RolesOf<Config, Config::masked || Config::ragged ? 32 : 24>;
  static constexpr int query_tile = Config::warpgroups * mma_rows, key_tile = Config::key_tile;

  using QueryFragment = MmaFragment<T, Config::head_size>;
  using Scores = Accumulator<key_tile>;
  using Weights = MmaFragment<T, key_tile>;
  using Head = HeadSplit<Config, Config::head_size>;
  using Value = HeadSplit<Config, Config::value_size>;
  using Output = Accumulator<Value::slice_cols>;
  using P = typename Scores::Partition;

  using Policies = Variants<Config, query_tile, key_tile, false, Roles::loading_warps>;
  using Mask = typename Policies::Mask;
  using Sink = conditional_t<Config::sinks, Sinks, NoSinks>;
  using Source = SourceOf<Config>;

  // Tensors are (batch, head, position, feature).
  using Queries =
      MaybeRaggedTma<Config::ragged, const T, 4, mma_rows, Head::chunk_cols, Roles::loading_warps>;
  using Keys = KeyTensor<Config, Head::chunk_cols, Roles::loading_warps>;
  using Values = KeyTensor<Config, Value::chunk_cols, Roles::loading_warps>;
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
  using KeyPipeline =
      PipelineFor<Roles::loading_warps, StreamedTile<Config, key_tile, Keys>, Config::stages, Step>;
  using ValuePipeline =
      conditional_t<Config::depth != 0, NoPipeline,
                    PipelineFor<Roles::loading_warps, typename Values::Tile, Config::stages>>;

  struct Shared : Parts<QueryPipeline, KeyPipeline, typename Policies::Scheduler::Shared,
                        ValuePipeline, typename Mask::Shared, typename Writer::Shared> {
    VIDRIAL_FN auto& queries() { return this->template part<0>(); }
    VIDRIAL_FN auto& keys() { return this->template part<1>(); }
    VIDRIAL_FN auto& jobs() { return this->template part<2>(); }
    VIDRIAL_FN auto& values() { return this->template part<3>(); }
    VIDRIAL_FN auto& mask() { return this->template part<4>(); }
    VIDRIAL_FN auto& outputs() { return this->template part<5>(); }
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
