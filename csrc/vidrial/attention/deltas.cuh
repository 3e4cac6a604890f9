// The start of the backward: each query's delta, which the gradient of every one of its weights is
// measured from. It is out . d_out, less the gradient of the log-sum-exp.
#pragma once

#include <vidrial/attention/statistics.cuh>

namespace vidrial::attention {

template <class Config>
struct Deltas {
  static constexpr int threads = 256, lanes = 8, run_length = 8;
  using P = RowMajorPartition<Config::rows, Config::value_size, threads / lanes, lanes, run_length>;
  using T = typename Config::dtype;
  using Input = Global<const T, 4, Config::aligned ? run_length : 1>;

  static VIDRIAL_FN void run(Input out, Input d_out, Global<const float, 3> d_lse,
                             Global<const float, 4> saved, Global<float, 4> statistics) {
    // Heads come first, for in most models they are neighbours in memory.
    const auto [head, tile, batch] =
        unravel(blockIdx.x, out.size(1), ceil_div(out.size(2), P::rows));
    const int row = tile * P::rows;

    Fragment<T, P> values, gradients;
    load(values, out.matrix(batch, head).from(row));
    load(gradients, d_out.matrix(batch, head).from(row));
    const auto shift = load_rows<P>(saved.column(batch, head, int(shifts)).from(row));
    auto offset = load_rows<P>(saved.column(batch, head, int(offsets)).from(row));
    const auto lse_gradient =
        d_lse ? load_rows<P>(d_lse.column(batch, head).from(row)) : PerRow<float, P>(0);

    auto products = convert<float>(values);
    const auto factors = convert<float>(gradients);
    for_each_element<P>([&](Element e) { products[e] *= factors[e]; });
    auto delta = reduce_rows(products, Sum{});
    for_each_row<P>([&](Element e) {
      // A row with no key must give zeros, whatever gradient its log-sum-exp of -inf was handed.
      const bool empty = offset[e] == -infinity;
      delta[e] = empty ? 0 : delta[e] - lse_gradient[e];
      offset[e] = empty ? 0 : offset[e];
    });
    store_rows<P>(statistics.column(batch, head, int(shifts)).from(row), shift);
    store_rows<P>(statistics.column(batch, head, int(offsets)).from(row), offset);
    store_rows<P>(statistics.column(batch, head, int(deltas)).from(row), delta);
  }
};

}  // namespace vidrial::attention
