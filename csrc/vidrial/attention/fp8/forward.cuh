// The forward's step in FP8 attention. Hopper's FP8 accumulator is short, so it sums one tile of
// values. Adding that to the float32 output also applies the scales of the weights and the values.
#pragma once

#include <vidrial/attention/forward_rows.cuh>
#include <vidrial/attention/fp8/rotation.cuh>
#include <vidrial/attention/fp8/weights.cuh>

namespace vidrial::attention {

template <class Config>
struct Fp8Forward {
  using L = ForwardLayouts<Config>;
  using P = typename L::P;
  using Rows = PerRow<float, P>;
  static_assert(Config::key_tile == block_keys && Config::value_size == channels &&
                !Config::queries_in_registers);

  static VIDRIAL_FN void consume(ForwardRows<Config> rows) {
    PipelineConsumer<typename L::KeyPipeline> keys(rows.shared.keys());
    PipelineConsumer<typename L::ValuePipeline> values(rows.shared.values());
    auto& output = rows.output;

    while (const auto work = rows.next_work()) {
      Queries queries = quantize_queries(rows, work);
      RowSums<P::slots> sums{Rows(-infinity), Rows(0)};
      fill(output, 0.f);

      for (bool last = false; !last;) {
        Fragment<int, P> products;
        keys.wait();
        gemm(products, queries.bytes, keys.tile());
        const Step step = keys.metadata().read();
        const float of_keys = keys.metadata().scale;
        last = step.last();
        gemm_wait(products), keys.pop_unfenced();

        Rows scale;
        for_each_row<P>([&](Element row) { scale[row] = queries.scales[row] * of_keys; });
        limit_scale(products, scale);
        rows.scoring.band.hide_outside(products, {work.row, step.col()}, 1, hidden_product);
        const Rows log2_unit = weigh(products, scale);
        auto weights = as_e4m3_operand(products);

        Accumulator<value_rows> sum;
        values.wait();
        gemm(sum, weights, values.tile());
        const Rows factor = join(sums, output, log2_unit);
        const float of_values = values.metadata();
        gemm_wait(sum), values.pop_unfenced();
        add(output, sums.total, sum, factor, of_values);
      }

      // The keys have lost their mean. Only the log-sum-exp and the sinks can tell.
      for_each_row<P>([&](Element row) {
        sums.running_max[row] += __shfl_sync(~0u, queries.mean_score, row.slot, 2);
      });
      rows.write(work, sums, 1);
    }
    L::Writer::wait();
  }

 private:
  struct Queries {
    OperandFragment<int8_t, channels> bytes;
    // Both for scores in units of log2. To save a register, a lane has the mean of one of its rows.
    Rows scales;
    float mean_score;
  };

  static VIDRIAL_FN Queries quantize_queries(ForwardRows<Config>& rows, const Work& work) {
    using Q = WidePartition<mma_rows, channels>;
    const auto& source = rows.source;
    const float* numbers =
        source.smoothing.matrix(work.batch, work.head / source.heads_per_key_head).origin;
    Fragment<typename L::T, Q> given;
    load(given, rows.queries.tile());
    auto x = convert<float>(given);
    Queries found;
    Rows mean_score(0);
    if (Config::sinks || rows.results.lse) {
      for_each_channel<Q>(numbers, key_mean,
                          [&](Element e, float mean) { mean_score[e] += x[e] * mean; });
      mean_score = combine_threads<Q>(mean_score, Sum{});
    }
    for_each_channel<Q>(numbers, query_factor, [&](Element e, float factor) { x[e] *= factor; });
    rotate_rows(x);
    found.scales = reduce_rows(x, MaxOrNaN{});
    for_each_row<Q>([&](Element row) { found.scales[row] = scale_for(found.scales[row], 127); });

    // By way of the warp's own rows of the tile, they get the order of the tensor cores' operand.
    const typename SharedTile<int8_t, mma_rows, channels>::View tile{rows.queries.tile().origin};
    store(tile, to_int8(x, found.scales)), __syncwarp(), load(found.bytes, tile);
    rows.queries.pop();
    const float scale = rows.softmax.exponent_scale();
    for_each_row<Q>([&](Element row) { found.scales[row] *= scale / channels; });
    found.mean_score = scale * (lane_index() % 2 ? mean_score.values[1] : mean_score.values[0]);
    return found;
  }

  // Returns what a tile's sums are to be multiplied by. The running maximum lags, as in
  // OnlineSoftmax.
  static VIDRIAL_FN Rows join(RowSums<P::slots>& sums, typename L::Output& output,
                              const Rows& log2_unit) {
    constexpr float headroom = 8;
    Rows factor, correction;
    bool any_moves = false;
    for_each_row<P>([&](Element row) {
      const float lead =
          log2_unit[row] == -infinity ? -infinity : log2_unit[row] - sums.running_max[row];
      const bool moves = lead > headroom;
      const float ratio = fast_exp2(moves ? -lead : lead);
      correction[row] = moves ? ratio : 1, factor[row] = moves ? 1 : ratio;
      sums.running_max[row] = moves ? log2_unit[row] : sums.running_max[row];
      sums.total[row] *= correction[row];
      any_moves |= moves;
    });
    if (any_lane(any_moves)) scale_rows(output, correction);
    return factor;
  }

  static VIDRIAL_FN void add(typename L::Output& output, Rows& total,
                             const Accumulator<value_rows>& sum, const Rows& factor,
                             float value_scale) {
    // Besides skipping a hidden tile, the branch keeps ptxas from putting this work off until the
    // next product has started, which could then not have the sum's registers.
    if (!any_lane(factor.values[0] != 0 || factor.values[1] != 0)) return;
    for_each_row<P>([&](Element row) {
      total[row] = fmaf(sum.values[channels / 2 + row.value], factor[row], total[row]);
    });
    for_each_element<typename L::Output::Partition>(
        [&](Element e) { output[e] = fmaf(sum[e], factor[e] * value_scale, output[e]); });
  }
};

}  // namespace vidrial::attention
