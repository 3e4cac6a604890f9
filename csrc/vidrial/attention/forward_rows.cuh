// What the main loops of the forward share: the state of 64 queries.
#pragma once

#include <vidrial/attention/forward_layouts.cuh>
#include <vidrial/attention/statistics.cuh>

namespace vidrial::attention {

template <class Config>
struct ForwardRows {
  using L = ForwardLayouts<Config>;
  using T = typename L::T;
  using P = typename L::P;
  using Assignment = typename L::Policies::Assignment;
  using Softmax = OnlineSoftmax<P>;

  // `warpgroup` numbers the block's groups of rows.
  VIDRIAL_FN ForwardRows(typename L::Shared& shared, int warpgroup, typename L::Results results,
                         const typename L::Policies& policies, typename L::Sink sinks,
                         const typename L::Source& source)
      : shared(shared),
        warpgroup(warpgroup),
        results(results),
        scoring(policies, shared.mask(), warpgroup),
        sinks(sinks),
        source(source),
        queries(shared.queries(), warpgroup),
        softmax(policies.exponent_scale) {}

  VIDRIAL_FN auto query_tile() const {
    return viewed_as<typename L::Operand>(queries.tile().template first_cols<Config::head_size>());
  }

  VIDRIAL_FN decltype(auto) query_operand() {
    if constexpr (Config::queries_in_registers) return (resident_queries);
    else return query_tile();
  }

  VIDRIAL_FN Assignment next_work() {
    queries.wait();
    const Assignment work = queries.metadata().read();
    return begin(work), work;
  }

  VIDRIAL_FN void begin(const Assignment& work) {
    scoring.begin(work);
    if constexpr (L::fp8_cache) {
      if (!work) return;
      key_scale = convert_queries<typename L::Operand>(queries.tile(), warpgroup);
      for_each_row<P>([&](Element row) { key_scale[row] *= source.scales.of_keys(work.head); });
    }
    if constexpr (Config::queries_in_registers) {
      load(resident_queries, query_tile());
      queries.pop();
    }
  }

  // From products to what the softmax takes.
  VIDRIAL_FN void find_scores(const Work& work, Step step) {
    if constexpr (L::fp8_cache) scale_rows(scores, key_scale);
    scoring.apply(scores, work, step);
  }

  VIDRIAL_FN void drop_weights(const Work& work, Step step) {
    scoring.dropout.for_each(work, step,
                             [&](Element e, bool stays) { scores[e] = stays ? scores[e] : 0; });
  }

  VIDRIAL_FN void keep_weights(const Work& work, Step step) {
    drop_weights(work, step);
    weights = convert<typename L::Operand>(scores);
  }

  VIDRIAL_FN void write(const Assignment& work, const Softmax& finished) {
    write(work, finished.sums(), finished.exponent_scale());
  }

  VIDRIAL_FN void write(const Assignment& work, RowSums<P::slots> sums, float exponent_scale) {
    const int batch = work.batch, head = work.head, col = L::Value::first_col();
    const auto rows = scoring.variants.sequences.rows(work);
    const auto own = [&](auto column) { return rows_of(column, rows).from(work.row); };
    const auto band = scoring.variants.band(work);
    if (source.template lacks_any<2>(batch, {band.begin(0), band.cols})) {
      sums.total = PerRow<float, P>(not_a_number);
    }
    auto totals = Softmax(exponent_scale).totals(sums);
    sinks.template join<P>(totals, exponent_scale, [&](int) { return head; });
    if (results.lse) store_rows<P>(own(results.lse.column(batch, head)), totals.log_sum_exp);
    for_each_row<P>([&](Element e) {
      totals.reciprocal[e] *= scoring.dropout.rescale() * source.scales.of_values(head);
    });
    if (const auto& statistics = results.statistics) {
      // It scales the sums itself: a scaled copy that outlived this branch would spill.
      if constexpr (is_half<T>)
        store_remainder<T>(own(results.remainder.matrix(batch, head)).from(0, col), output,
                           totals.reciprocal);
      store_rows<P>(own(statistics.column(batch, head, int(shifts))), totals.shift);
      store_rows<P>(own(statistics.column(batch, head, int(offsets))), totals.offset);
    }
    scale_rows(output, totals.reciprocal);
    L::Writer::wait();
    L::Writer::write(rows_of(results.out, rows), {batch, head, work.row, col}, output,
                     shared.outputs(), warpgroup);
    __syncwarp();  // or the compiler takes the main loop for divergent, and slows it
  }

  typename L::Shared& shared;
  const int warpgroup;
  const typename L::Results results;
  typename L::Policies::Scoring scoring;
  const typename L::Sink sinks;
  const typename L::Source& source;
  PipelineConsumer<typename L::QueryPipeline, Config::warpgroups> queries;

  typename L::QueryFragment resident_queries;
  typename L::Scores scores;
  typename L::Weights weights;
  typename L::Output output;
  Softmax softmax;
  PerRow<float, P> key_scale;  // of an FP8 cache, times what the queries were divided by
};

}  // namespace vidrial::attention
