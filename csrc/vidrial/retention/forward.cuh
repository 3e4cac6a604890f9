// The forward's last kernel: it adds the intra-chunk weights to the inter-chunk part, and divides.
#pragma once

#include <vidrial/retention/intra_chunk.cuh>

namespace vidrial::retention {

template <class Config>
class ForwardPass {
  using T = typename Config::dtype;
  using P = Scores::Partition;
  using ValuePartition = MmaPartition<mma_rows, Config::value_size>;
  static constexpr int degree = Config::degree;
  // Squares fit bfloat16 and float32 as they are.
  static constexpr bool scaled = degree > 2 || is_same_v<T, float16>;

 public:
  static constexpr bool rows_are_keys = false, keeps_values = false;

  struct Tensors {
    const Global<const bfloat16, 4, 8>& numerators;
    const Global<const float, 3>& denominators;
    const Global<const float, 4, 2>& centers;
    const Global<T, 4, 8>& out;
    const Global<bfloat16, 4, 8>& remainders;  // None, unless a backward follows
    const Global<float, 3>& shifts;

    static VIDRIAL_FN Tensors assemble(const Global<const bfloat16, 4, 8>& numerators,
                                       const Global<const float, 3>& denominators,
                                       const Global<const float, 4, 2>& centers,
                                       const Global<T, 4, 8>& out,
                                       const Global<bfloat16, 4, 8>& remainders,
                                       const Global<float, 3>& shifts) {
      return {numerators, denominators, centers, out, remainders, shifts};
    }
  };

  // The inter-chunk part counts as one key. Rounding can leave its weight negative; then it has
  // none.
  VIDRIAL_FN ForwardPass(Tensors from, const Work& work, Gates gates, const Side& side,
                         int key_head)
      : gate_sums(gates.of_rows<P>(work.batch, key_head, work.rows.begin)),
        sums(inter_chunk_part<Config::value_size>(from.numerators, work, side)) {
    const int row = work.rows.begin - side.span().begin;
    TileRows weight(0), reciprocal;
    if (row >= 0) {
      weight = load_rows<P>(from.denominators.column(work.batch, work.head).from(row));
      Accumulator<Config::value_size> center;
      load(center, from.centers.row(work.batch, key_head, work.chunk));
      for_each_element<ValuePartition>([&](Element e) { sums[e] += weight[e] * center[e]; });
    }
    for_each_row<P>([&](Element e) {
      const bool none = weight[e] < cuda::std::numeric_limits<float>::min();
      reciprocal[e] = none ? 0 : scaled ? arch::approximate_reciprocal(weight[e]) : 1;
      totals[e] = none || P::origin().col != 0 ? 0 : scaled ? 1 : weight[e];
      if (!none) scale.largest[e] = arch::approximate_sqrt(weight[e]);
    });
    scale_rows(sums, reciprocal);
  }

  template <class Queries, class Keys>
  VIDRIAL_FN void add(const Queries& queries, const Keys& keys, float offset, bool diagonal) {
    Scores x;
    gemm(x, queries.heads.view(), keys.heads.view());
    gemm_wait(x);
    for_each_decay<false>(gate_sums, keys.statistics.view(), offset, diagonal,
                          [&](Element e, float decay) { x[e] *= decay; });
    if constexpr (scaled) {
      TileRows ratio = scale.fit(x);
      for_each_row<P>(
          [&](Element e) { ratio[e] = power<degree>(ratio[e]), totals[e] *= ratio[e]; });
      scale_rows(sums, ratio);
    }
    for_each_element<P>([&](Element e) { x[e] = power<degree>(x[e]); });

    auto weights = convert<T>(x);
    gemm_add(sums, weights, keys.values.view().transposed());
    fold_rows(totals, convert<float>(weights), Sum{});  // as rounded, so that one key gives its v
    gemm_wait(sums);
  }

  VIDRIAL_FN void write(Tensors to, const Work& work) {
    const TileRows total = combine_threads<P>(totals, Sum{});
    const TileRows checksum = reduce_rows(sums, Sum{});
    TileRows reciprocal, shift;
    for_each_row<P>([&](Element e) {
      const bool none = total[e] < cuda::std::numeric_limits<float>::min();
      const float root = (scaled ? __log2f(scale.largest[e]) : 0) + __log2f(total[e]) / degree;
      reciprocal[e] = none ? 0 : arch::approximate_reciprocal(total[e]);
      shift[e] = none ? -infinity : gate_sums[e] - root;
      if (!isfinite(checksum[e] + total[e])) shift[e] = not_a_number;  // for repair.cuh
    });
    scale_rows(sums, reciprocal);
    const auto out = convert<T>(sums);
    store(to.out.matrix(work.batch, work.head).from(work.rows.begin), widen(out));
    // Where one key has most of the weight, the gradients come from how little out differs from its
    // v.
    if (to.remainders) {
      const auto rounded = convert<float>(out);
      for_each_element<ValuePartition>([&](Element e) { sums[e] -= rounded[e]; });
      store(to.remainders.matrix(work.batch, work.head).from(work.rows.begin),
            widen(convert<bfloat16>(sums)));
    }
    store_rows<P>(to.shifts.column(work.batch, work.head).from(work.rows.begin), shift);
  }

 private:
  const TileRows gate_sums;
  Accumulator<Config::value_size> sums;
  TileRows totals;
  RunningScale scale;
};

template <class Config>
using Forward = IntraChunk<Config, ForwardPass<Config>>;

}  // namespace vidrial::retention
