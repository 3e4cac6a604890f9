// What becomes of a warpgroup's sums in decode: the output, or one of the parts that are merged.
#pragma once

#include <vidrial/attention/decode/tasks.cuh>

namespace vidrial::attention {

template <class Config>
struct DecodeEpilogue {
  using L = DecodeLayouts<Config>;
  using T = typename L::T;

  const typename L::Outputs& out;
  const Global<float, 3>& lse;
  const typename L::PartialResults& partial;
  const DecodeTasks<Config>& tasks;
  const typename L::Source& source;
  const typename L::Sink sinks;
  const float scale;
  const int warpgroup;

  VIDRIAL_FN int first_col() const { return warpgroup * L::output_cols; }

  VIDRIAL_FN auto part_of(const DecodeTask& task, int part) const {
    const Range rows{0, task.heads.size() * task.queries};
    return rows_of(partial.matrix(tasks.interleaved(task.piece.first_slot() + part)), rows);
  }

  // As `store`, but with one address for each row. One for each pair would spill at large sizes.
  static VIDRIAL_FN void store_part(GlobalView<float, 4> part, const typename L::Output& output) {
    using O = typename L::Output::Partition;
    const auto own = part.from(O::origin().row, O::origin().col);
    unroll<O::values / 2>([&](int pair) {
      const Place p = O::offset(2 * pair);
      const uint32_t words[] = {output.words()[2 * pair], output.words()[2 * pair + 1]};
      arch::store_words_if(p.row < own.rows, &own[p], words);
    });
  }

  // A softmax over the parts' maxima, of which each lane of a row takes one. The order is fixed, so
  // the bits never vary.
  VIDRIAL_FN void merge(const DecodeTask& task, int row) const {
    using M = typename L::Merged::Partition;
    using Number = PerRow<float, M>;
    constexpr int together = L::parts_together;
    const int lane = lane_index() % L::merge_lanes;
    const auto first_part = part_of(task, 0).from(row);
    const int parts = first_part.contains({M::origin().row, 0}) ? task.piece.parts : 0;
    const int64_t stride = &part_of(task, 1)[{0, 0}] - &part_of(task, 0)[{0, 0}];
    typename L::Merged output;
    fill(output, 0.f);
    float running_max = -infinity, total = 0;

    for (int first = 0; first < task.piece.parts; first += together) {
      typename L::Merged outputs[together];
      unroll<together>([&](int i) {
        auto part = first_part.from(0, first_col());
        part.origin += (first + i) * stride, part.rows = first + i < parts ? M::rows : 0;
        load(outputs[i], part);
      });
      const int own = first + lane;
      const bool present = lane < together && own < parts;
      const float* sums = &first_part[{M::origin().row, Config::value_size}] + own * stride;
      const float own_max = present ? sums[0] : -infinity, own_total = present ? sums[1] : 0;

      const float top = combine_threads<M>(Number(fmaxf(running_max, own_max)), Max{}).values[0];
      const float weight = weight_of(own_max, top, scale),
                  kept = weight_of(running_max, top, scale);
      scale_rows(output, Number(kept));
      total = total * kept + own_total * weight, running_max = top;
      unroll<together>([&](int i) {
        const float factor = __shfl_sync(~0u, weight, lane_index() - lane + i);
        for_each_element<M>([&](Element e) { output[e] += factor * outputs[i][e]; });
      });
    }
    write(task, row, output, {Number(running_max), combine_threads<M>(Number(total), Sum{})});
  }

  template <class R>
  VIDRIAL_FN void write(const DecodeTask& task, int first_row, Fragment<float, R>& output,
                        const RowSums<R::slots>& sums) const {
    auto totals = OnlineSoftmax<R>(scale).totals(sums);
    sinks.template join<R>(totals, scale, [&](int row) {
      return task.heads.begin + (first_row + row) % task.heads.size();
    });
    for_each_row<R>(
        [&](Element e) { totals.reciprocal[e] *= source.scales.of_values(task.heads.begin); });
    scale_rows(output, totals.reciprocal);

    const int live_rows = task.heads.size() * task.queries - first_row;
    fill_from_column(output, 0.f, [&](int row) { return row < live_rows ? R::cols : 0; });
    store(out.folded(task.batch, task.heads, out.size(2)).from(first_row, first_col()),
          convert<T>(output));
    if (!lse || warpgroup > 0) return;
    for_each_row<R>([&](Element e) {
      if (place_of<R>(e).row >= live_rows) totals.log_sum_exp[e] = -infinity;
    });
    store_rows<R>(lse.folded(task.batch, task.heads, out.size(2)).from(first_row),
                  totals.log_sum_exp);
  }
};

}  // namespace vidrial::attention
