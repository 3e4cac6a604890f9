// The backward's last two kernels. One keeps queries and sums their gradient. The other keeps keys,
// so that its tiles are transposed, and sums the gradients of k and v.
#pragma once

#include <vidrial/retention/intra_chunk.cuh>

namespace vidrial::retention {

template <class Config>
class BackwardPass {
  using T = typename Config::dtype;
  using P = Scores::Partition;
  static constexpr int degree = Config::degree;
  // The scores' gradients go as 1 / (|q| |k|), which float16 may be too narrow for.
  static constexpr bool scaled = is_same_v<T, float16>;

 public:
  static constexpr bool rows_are_keys = Config::keys, keeps_values = true;

  // Each row's `flow` is the sum of its weights times their gradients.
  struct Tensors {
    const Global<const float, 4>& statistics;
    const Global<const bfloat16, 4, 8>&inter_heads, &inter_values;
    const Global<T, 4, 8>&d_heads, &d_values;
    const Global<float, 3>& flows;

    static VIDRIAL_FN Tensors assemble(const Global<const float, 4>& statistics,
                                       const Global<const bfloat16, 4, 8>& inter_heads,
                                       const Global<const bfloat16, 4, 8>& inter_values,
                                       const Global<T, 4, 8>& d_heads,
                                       const Global<T, 4, 8>& d_values,
                                       const Global<float, 3>& flows) {
      return {statistics, inter_heads, inter_values, d_heads, d_values, flows};
    }
  };

  VIDRIAL_FN BackwardPass(Tensors from, const Work& work, Gates gates, const Side& side,
                          int key_head)
      : d_heads(inter_chunk_part<Config::head_size>(from.inter_heads, work, side)) {
    const auto plane = [&](int number) {
      return load_rows<P>(
          from.statistics.column(work.batch, work.head, number).from(work.rows.begin));
    };
    if constexpr (rows_are_keys) {
      own_sums = gates.of_rows<P>(work.batch, key_head, work.rows.begin);
      d_values = inter_chunk_part<Config::value_size>(from.inter_values, work, side);
    } else {
      own_sums = plane(shifts), own_deltas = plane(deltas);
    }
    if constexpr (scaled) scale.largest = TileRows(least_scale);
    scale_rows(d_heads, TileRows(1 / (degree * (scaled ? least_scale : 1))));
  }

  template <class Own, class Other>
  VIDRIAL_FN void add(const Own& own, const Other& other, float offset, bool diagonal) {
    Scores x, d_x;
    gemm(x, own.heads.view(), other.heads.view());
    gemm(d_x, own.values.view(), other.values.view());
    gemm_wait<1>(x), gemm_wait(d_x);
    const auto statistics = other.statistics.view();
    const Scores other_deltas = of_columns(statistics, rows_are_keys ? deltas : shifts);
    for_each_element<P>(
        [&](Element e) { d_x[e] -= rows_are_keys ? other_deltas[e] : own_deltas[e]; });
    pin(d_x);
    for_each_decay<rows_are_keys>(
        own_sums, statistics, offset, diagonal, [&](Element e, float decay) {
          const float root = x[e] * decay, lower = power<degree - 1>(root);
          const float slope = lower * d_x[e];
          flows[e] += slope * root;
          x[e] = lower * root;
          d_x[e] = slope * decay;
        });

    auto weights = convert<T>(x);
    if constexpr (scaled) scale_rows(d_heads, scale.fit(d_x));
    auto d_scores = convert<T>(d_x);
    if constexpr (rows_are_keys) gemm_add(d_values, weights, other.values.view().transposed());
    gemm_add(d_heads, d_scores, other.heads.view().transposed());
    gemm_wait(d_heads);
    if constexpr (rows_are_keys) pin(d_values);
  }

  VIDRIAL_FN void write(Tensors to, const Work& work) {
    const int batch = work.batch, head = work.head, row = work.rows.begin;
    TileRows factor;
    for_each_row<P>([&](Element e) { factor[e] = degree * (scaled ? scale.largest[e] : 1); });
    scale_rows(d_heads, factor);
    store(to.d_heads.matrix(batch, head).from(row), widen(convert<T>(d_heads)));
    if constexpr (rows_are_keys) {
      store(to.d_values.matrix(batch, head).from(row), widen(convert<T>(d_values)));
    }
    store_rows<P>(to.flows.column(batch, head).from(row), combine_threads<P>(flows, Sum{}));
  }

 private:
  // Far below all that a float16 gradient can show, and far from overflowing the inter-chunk part.
  static constexpr float least_scale = 0x1p-64;

  Accumulator<Config::head_size> d_heads;
  Accumulator<Config::value_size> d_values;
  TileRows own_sums, own_deltas, flows{0};
  RunningScale scale;
};

template <class Config>
using Backward = IntraChunk<Config, BackwardPass<Config>>;

}  // namespace vidrial::retention
