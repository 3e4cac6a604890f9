// The weights of a tile of the intra-chunk part. Each is the power of a root, score exp2(gates).
#pragma once

#include <vidrial/retention/operands.cuh>

namespace vidrial::retention {

using Scores = Accumulator<mma_rows>;
using TileRows = PerRow<float, Scores::Partition>;

template <int Exponent>
VIDRIAL_FN float power(float x) {
  if constexpr (Exponent == 1) return x;
  else if constexpr (Exponent % 2) return x * power<Exponent - 1>(x);
  else return power<Exponent / 2>(x * x);
}

// One plane of a tile's statistics, which belong to its columns.
template <class View>
VIDRIAL_FN Scores of_columns(View statistics, int plane) {
  Scores x;
  load(x, statistics.template repeated_row<mma_rows>(plane));
  return x;
}

// Calls f(element, exp2(query's sum + offset - key's sum)), with 0 for a key after the query. Both
// backward passes round this alike, so their sums cancel in the gradient of the gates.
template <bool RowsAreKeys, class View, class F>
VIDRIAL_FN void for_each_decay(const TileRows& of_rows, View statistics, float offset,
                               bool diagonal, F&& f) {
  using P = Scores::Partition;
  const auto visit = [&](bool masked) {
    const Scores of_cols = of_columns(statistics, shifts);
    const int ahead = P::origin().row - P::origin().col;
    for_each_element<P>([&](Element e) {
      const float query = RowsAreKeys ? of_cols[e] : of_rows[e];
      const float key = RowsAreKeys ? of_rows[e] : of_cols[e];
      const int behind = P::offset(e.value).col - P::offset(e.value).row;
      const bool hidden = masked && (RowsAreKeys ? behind < ahead : behind > ahead);
      f(e, fast_exp2(hidden ? -infinity : query + offset - key));
    });
  };
  if (diagonal) visit(true);
  else visit(false);
}

// Keeps a product's left operand within [-1, 1], by a factor for each row that the sums share.
struct RunningScale {
  static constexpr float least = 1e-30;
  TileRows largest{least};

  // Divides x by the largest magnitude so far. Returns the old largest over the new.
  VIDRIAL_FN TileRows fit(Scores& x) {
    using P = Scores::Partition;
    TileRows next = largest, reciprocal, ratio;
    for_each_element<P>([&](Element e) { next[e] = fmaxf(next[e], fabsf(x[e])); });
    next = combine_threads<P>(next, Max{});
    for_each_row<P>([&](Element e) {
      reciprocal[e] = arch::approximate_reciprocal(next[e]);
      ratio[e] = next[e] == largest[e] ? 1 : largest[e] * reciprocal[e];
    });
    scale_rows(x, reciprocal);
    largest = next;
    return ratio;
  }
};

}  // namespace vidrial::retention
