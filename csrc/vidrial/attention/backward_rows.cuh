// What the main loops of the backward share: the state of 64 resident rows.
// backward_layouts.cuh names the operands.
#pragma once

#include <vidrial/attention/backward_layouts.cuh>
#include <vidrial/attention/variants/captured_gradients.cuh>

namespace vidrial::attention {

template <class Config>
struct BackwardRows {
  using L = BackwardLayouts<Config>;
  using T = typename L::T;
  using P = typename L::P;
  using Scored = typename L::Scored;
  using Valued = typename L::Valued;

  // `warpgroup` numbers the block's groups of rows.
  VIDRIAL_FN BackwardRows(typename L::Shared& shared, int warpgroup, typename L::Inputs inputs,
                          typename L::Results results, const typename L::Policies& policies)
      : shared(shared),
        warpgroup(warpgroup),
        results(results),
        d_out(inputs.resident_valued),
        scoring(policies, shared.mask(), warpgroup),
        scale(policies.exponent_scale),
        statistics(shared.statistics(), inputs.statistics),
        resident(shared.resident(), warpgroup) {}

  template <class W>
  VIDRIAL_FN auto rows_in(const W& work) const {
    return scoring.variants.sequences.rows(work);
  }

  VIDRIAL_FN Work next_work() {
    resident.wait();
    const Work work = resident.metadata().read();
    return begin(work, resident.metadata()), work;
  }

  VIDRIAL_FN void begin(const Work& work, const typename L::Policies::Assignment& whole) {
    if (work) {
      if constexpr (!L::rows_are_keys && Config::depth)
        statistics.begin(work, rows_in(whole), d_out);
      else if constexpr (!L::rows_are_keys)
        statistics.begin(work, rows_in(whole), resident.tile()->valued());
      scoring.begin(whole);
      live_rows = rows_in(whole).size() - work.row;
    }
    if constexpr (Config::resident_in_registers) {
      load(resident_scored, Scored::unpadded(resident.tile()->scored()));
      if constexpr (L::sums_scored)
        load(resident_valued, Valued::unpadded(resident.tile()->valued()));
      if constexpr (!L::fused) resident.pop();
    }
  }

  VIDRIAL_FN decltype(auto) scored_operand() {
    if constexpr (Config::resident_in_registers) return (resident_scored);
    else return Scored::unpadded(resident.tile()->scored());
  }

  VIDRIAL_FN decltype(auto) valued_operand() {
    if constexpr (Config::resident_in_registers) return (resident_valued);
    else return Valued::unpadded(resident.tile()->valued());
  }

  // All that takes a branch. Returns what `differentiate` needs.
  VIDRIAL_FN auto adjust_scores(const Work& work, Step step, bool shifted) {
    const auto modified = scoring.apply(scores, work, step);
    // Keys past the end are zeros, but their weights may overflow, and would reach the queries.
    if (shifted || (L::fused && live_rows < mma_rows)) [[unlikely]] {
      const auto shift = statistics[shifts];
      for_each_element<P>([&](Element e) {
        const bool dead = L::fused && place_of<P>(e).row >= live_rows;
        scores[e] = dead ? -infinity : scores[e] - shift[e];
      });
    }
    return modified;
  }

  // Turns the scores into weights.
  VIDRIAL_FN void weigh() {
    const auto offset = statistics[offsets];
    for_each_element<P>(
        [&](Element e) { scores[e] = fast_exp2(fmaf(scores[e], scale, -offset[e])); });
  }

  // Turns the weights' gradients into the scores'.
  template <class Modified>
  VIDRIAL_FN void differentiate(const Work& work, Step step, const Modified& modified) {
    const auto delta = statistics[deltas];
    const float rescale = scoring.dropout.rescale();
    scoring.dropout.for_each(work, step, [&](Element e, bool stays) {
      if constexpr (L::sums_scored) {
        gradients[e] = scores[e] * (stays ? fmaf(gradients[e], rescale, -delta[e]) : -delta[e]);
      }
      scores[e] = stays ? scores[e] : 0;
    });
    const auto& mods = scoring.variants.mods;
    const bool adds = Scored::first_col() == 0;  // every slice has the same gradients
    if constexpr (Config::of_bias && ScoreMods<Config>::of_user) {
      if (adds)
        add_captured_gradients(results.bias.matrix(0, 0).origin, mods.mod.mod.function, gradients,
                               modified, scoring.tile_of(work, step), live_rows);
      __syncwarp();
    } else if constexpr (Config::of_bias) {
      const auto bias = results.bias.matrix(work.batch, work.head);
      if (adds) add_to(rows_of(bias, rows_in(work)).from(work.row, step.col()), gradients);
      __syncwarp();
    }
    if constexpr (L::sums_scored) mods.chain(gradients, modified);
  }

  VIDRIAL_FN void clear_sums() { fill(scored_sum, 0.f), fill(valued_sum, 0.f); }

  VIDRIAL_FN void write(const Work& work) {
    const auto rows = rows_in(work);
    Scored::Writer::wait(), Valued::Writer::wait();
    if constexpr (L::sums_scored) {
      scale_rows(scored_sum, PerRow<float, P>(results.scale));
      Scored::Writer::write(rows_of(results.scored, rows),
                            {work.batch, work.head, work.row, Scored::first_col()}, scored_sum,
                            shared.scored_output(), warpgroup);
    }
    if constexpr (L::sums_valued) {
      scale_rows(valued_sum, PerRow<float, P>(scoring.dropout.rescale()));
      Valued::Writer::write(rows_of(results.valued, rows),
                            {work.batch, work.head, work.row, Valued::first_col()}, valued_sum,
                            shared.valued_output(), warpgroup);
    }
    __syncwarp();  // or the compiler takes the main loop for divergent, and slows it
  }

  typename L::Shared& shared;
  const int warpgroup;
  const typename L::Results results;
  const typename Valued::Resident& d_out;  // if rows are queries
  typename L::Policies::Scoring scoring;
  const float scale;
  int live_rows;
  typename L::Statistics statistics;
  PipelineConsumer<typename L::ResidentPipeline, Config::warpgroups> resident;

  MmaFragment<T, Scored::size> resident_scored;
  MmaFragment<T, Valued::size> resident_valued;
  typename L::Scores scores, gradients;
  typename L::Operand weights, score_gradients;
  Accumulator<Scored::slice_cols> scored_sum;
  Accumulator<Valued::slice_cols> valued_sum;
};

}  // namespace vidrial::attention
