// What each token's features are multiplied with on their way into a state. For a key that is
// decay (v - center, 1). For a query, in the backward, it is
// decay (d_out, d_out . center - delta) / denominator.
#pragma once

#include <vidrial/retention/gates.cuh>

namespace vidrial::retention {

// The planes of the queries' statistics. A shift is the gates' sum within the tile, less log2 of
// the degree's root of the denominator; it is -inf for a row with no weight. Delta is out . d_out.
enum Plane { shifts, deltas };

template <class Config>
struct MakeOperands {
  static constexpr int threads = 256, lanes = 4;
  using T = typename Config::dtype;
  using P = RowMajorPartition<mma_rows, Config::value_size, threads / lanes, lanes, 8>;
  using Last = Fragment<float, RowMajorPartition<mma_rows, 8, threads / lanes, lanes, 2>>;

  // For keys, x is v and the next four are None. For queries it is d_out.
  static VIDRIAL_FN void run(Global<const T, 4, 8> x, Global<const T, 4, 8> out,
                             Global<const bfloat16, 4, 8> remainders,
                             Global<const float, 3> saved_shifts, Global<float, 4> statistics,
                             Global<bfloat16, 4, 8> operands, Global<const float, 4, 4> centers,
                             Global<const int, 3> starts, Gates gates, Side side) {
    // Heads come first, for in most models they are neighbours in memory.
    const auto [head, tile, batch] =
        unravel(blockIdx.x, x.size(1), ceil_div(side.keys ? side.span().end : x.size(2), mma_rows));
    const int row = tile * mma_rows, key_head = head / (x.size(1) / gates.heads());

    Fragment<T, P> loaded;
    load(loaded, x.matrix(batch, head).from(row));
    auto values = convert<float>(loaded);
    PerRow<float, P> sums, last(1);
    if (side.keys) {
      sums = gates.of_rows<P>(batch, key_head, row);
    } else {
      load(loaded, out.matrix(batch, head).from(row));
      Fragment<bfloat16, P> remainder;
      load(remainder, remainders.matrix(batch, head).from(row));
      sums = load_rows<P>(saved_shifts.column(batch, head).from(row));
      auto products = convert<float>(loaded);
      const auto rest = convert<float>(remainder);
      for_each_element<P>([&](Element e) { products[e] = (products[e] + rest[e]) * values[e]; });
      const auto delta = reduce_rows(products, Sum{});
      for_each_row<P>([&](Element e) {
        if (row + place_of<P>(e).row >= side.length) sums[e] = -infinity;
        last[e] = -delta[e];
      });
      store_rows<P>(statistics.column(batch, head, int(shifts)).from(row), sums);
      store_rows<P>(statistics.column(batch, head, int(deltas)).from(row), delta);
    }
    if (row < side.span().begin) return;

    const int chunk = side.chunk_of(row);
    auto factors = gates.decays(sums, side, batch, key_head, row);
    Fragment<float, P> center;
    load(center, centers.row(batch, key_head, chunk + side.keys));
    if (side.keys) {
      // The keys of an earlier document may hold anything.
      const int forgotten = starts.row(batch, key_head)[{0, chunk}] - row;
      for_each_element<P>([&](Element e) {
        values[e] -= center[e];
        if (place_of<P>(e).row < forgotten) values[e] = factors[e] = 0;
      });
    } else {
      for_each_element<P>([&](Element e) { center[e] *= values[e]; });
      const auto along_center = reduce_rows(center, Sum{});
      for_each_row<P>([&](Element e) { last[e] += along_center[e]; });
    }
    Last padded;
    for_each_element<typename Last::Partition>([&](Element e) {
      padded[e] = place_of<typename Last::Partition>(e).col == 0 ? last[e] * factors[e] : 0;
    });
    scale_rows(values, factors);
    const auto to = operands.matrix(batch, head).from(row - side.span().begin);
    store(to, convert<bfloat16>(values));
    store(to.from(0, Config::value_size), convert<bfloat16>(padded));
  }
};

}  // namespace vidrial::retention
