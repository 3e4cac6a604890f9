// Everything that the backward kernel derives from its config.
#pragma once

#include <vidrial/attention/sm80/query_exchange.cuh>
#include <vidrial/attention/sm90/query_exchange.cuh>
#include <vidrial/attention/split_d/chunks.cuh>
#include <vidrial/attention/statistics.cuh>
#include <vidrial/attention/variants/variants.cuh>

namespace vidrial::attention {

// A pass keeps rows of two tensors resident, and streams columns of the other two past them. Of
// each pair, the "scored" tensor makes the scores, and the "valued" one makes the gradient of the
// weights.
//
//   pass     resident    streamed    scored gradient    valued gradient
//   queries  q, d_out    k, v        dq += dS k         -
//   keys     k, v        q, d_out    dk += dS^T q       dv += P^T d_out
//
// A keys' pass is "fused" if it finds the queries' gradient too: see query_gradient.cuh.
template <class Config>
struct BackwardLayouts {
  using T = typename Config::dtype;
  static constexpr bool rows_are_keys = Config::of_keys || Config::of_values;
  static constexpr bool fused = rows_are_keys && Config::of_queries;
  // The producer is cramped in 24 registers, but unmasked keys' passes have no more to spare.
  using Roles = RolesOf<Config, Config::masked || Config::ragged || !rows_are_keys ? 32 : 24>;
  static constexpr bool sums_scored = Config::of_queries || Config::of_keys;
  static constexpr bool sums_valued = Config::of_values;
  static constexpr int row_tile = Config::warpgroups * mma_rows, col_tile = Config::tile;

  using Scores = Accumulator<col_tile>;
  using Operand = MmaFragment<T, col_tile>;
  using P = typename Scores::Partition;

  using Policies = Variants<Config, row_tile, col_tile, rows_are_keys, Roles::loading_warps, fused>;
  using Mask = typename Policies::Mask;
  using Queries = conditional_t<fused, QueryGradient<Config, Policies>, NoQueryGradient>;
  using Exchange = conditional_t<
      !fused, NoQueryExchange,
      conditional_t<Config::mma_m != 0, MultistageQueryExchange<Queries>, QueryExchange<Queries>>>;

  // One of the two tensors of a pair. Shared tiles are padded as in the forward.
  template <int Size, int Stages, bool Summed, class StageMetadata, int ResidentUnit = 32>
  struct Side : HeadSplit<Config, Size> {
    static_assert(Stages > 1 || !Summed || Config::depth,
                  "a sum keeps one tile while the next is in use");
    using HeadSplit<Config, Size>::chunk_cols, HeadSplit<Config, Size>::slice_cols;
    static constexpr int size = Size;
    using Resident = MaybeRaggedTma<Config::ragged, const T, 4, mma_rows,
                                    round_up(chunk_cols, ResidentUnit), Roles::loading_warps>;
    using Streamed = MaybeRaggedTma<Config::ragged, const StreamedType<Config>, 4, col_tile,
                                    chunk_cols, Roles::loading_warps>;
    using Stream = PipelineFor<Roles::loading_warps, StreamedTile<Config, col_tile, Streamed>,
                               Stages, StageMetadata>;
    using Writer = conditional_t<Config::staged_output && Summed,
                                 StagedOutput<T, 4, Size, Config::warpgroups, Config::ragged>,
                                 DirectOutput<T, 4, slice_cols, Config::aligned_output>>;

    template <class View>
    static VIDRIAL_FN auto unpadded(View view) {
      return view.template first_cols<Size>();
    }
  };
  using Scored = Side<Config::head_size, Config::stages, sums_scored, Step, fused ? 64 : 32>;
  using Valued = Side<Config::value_size, Config::value_stages, sums_valued, NoMetadata>;

  using Statistics =
      conditional_t<rows_are_keys, ColumnStatistics<col_tile, Config::ragged, Roles::loading_warps>,
                    RowStatistics<col_tile, typename Valued::Resident, Config::aligned_output>>;
  // Copying words would hold the producer up, so another warp does it.
  static constexpr bool statistics_apart = rows_are_keys && Config::ragged && !fused;

  // The values' gradient alone has no use for the resident values.
  struct ResidentTiles
      : Parts<typename Scored::Resident::Tile,
              conditional_t<sums_scored, typename Valued::Resident::Tile, Absent>> {
    VIDRIAL_FN ResidentTiles* view() { return this; }
    VIDRIAL_FN auto scored() { return this->template part<0>().view(); }
    VIDRIAL_FN auto valued() { return this->template part<1>().view(); }
  };
  template <class Tile, int Stages>
  using RowPipeline = PipelineFor<Roles::loading_warps, Tile, Config::warpgroups * Stages,
                                  typename Policies::Assignment>;
  // Split-D streams all columns through the scored pipeline, and has one for each tensor's rows.
  using RowChunk = typename Scored::Resident::Tile;
  using ResidentPipeline = RowPipeline<conditional_t<Config::depth != 0, RowChunk, ResidentTiles>,
                                       Config::resident_stages>;
  using ValuedPipeline =
      conditional_t<Config::depth != 0,
                    RowPipeline<conditional_t<sums_scored, RowChunk, Absent>, Config::value_stages>,
                    typename Valued::Stream>;

  struct Inputs {
    const typename Scored::Resident& resident_scored;
    const typename Valued::Resident& resident_valued;
    const typename Scored::Streamed& scored;
    const typename Valued::Streamed& valued;
    const typename Statistics::Tensor& statistics;

    VIDRIAL_FN int key_heads() const {
      return rows_are_keys ? resident_scored.size(1) : scored.size(1);
    }

    // How many query heads each of a gradient's `heads` sums over.
    VIDRIAL_FN int span_of(unsigned heads) const {
      return rows_are_keys ? scored.size(1) / heads : 1;
    }
  };

  struct Results {
    const typename Scored::Writer::Tensor& scored;
    const typename Valued::Writer::Tensor& valued;
    const Global<float, 4, 2>& bias;
    float scale;  // of the scored gradient
    const typename Queries::Tensors& queries;
  };

  struct Shared : Parts<typename Scored::Writer::Shared, typename Valued::Writer::Shared,
                        typename Mask::Shared, typename Exchange::Shared, ResidentPipeline,
                        typename Scored::Stream, ValuedPipeline, typename Statistics::Shared,
                        typename Policies::Scheduler::Shared> {
    VIDRIAL_FN auto& scored_output() { return this->template part<0>(); }
    VIDRIAL_FN auto& valued_output() { return this->template part<1>(); }
    VIDRIAL_FN auto& mask() { return this->template part<2>(); }
    VIDRIAL_FN auto& exchange() { return this->template part<3>(); }
    VIDRIAL_FN auto& resident() { return this->template part<4>(); }
    VIDRIAL_FN auto& scored() { return this->template part<5>(); }
    VIDRIAL_FN auto& valued() { return this->template part<6>(); }
    VIDRIAL_FN auto& statistics() { return this->template part<7>(); }
    VIDRIAL_FN auto& jobs() { return this->template part<8>(); }
  };

  static constexpr void describe(Facts& facts) {
    facts.number("row tile", row_tile);
    facts.number("consumer registers", Roles::trades_registers ? Roles::consumer_registers : 255);
    facts.number("resident pipeline bytes", sizeof(ResidentPipeline));
    facts.number("scored pipeline bytes", sizeof(typename Scored::Stream));
    facts.number("valued pipeline bytes", sizeof(ValuedPipeline));
    facts.layout<typename Scored::Resident::Tile>("resident");
    facts.layout<typename Scored::Streamed::Tile>("streamed");
    facts.layout<Scores>("scores");
    facts.layout<Accumulator<sums_scored ? Scored::slice_cols : Valued::slice_cols>>("gradient");
  }
};

}  // namespace vidrial::attention
