// From the gradient of activation(gate) * up to those of gate and up.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::matmul {

template <class Config>
struct DualGradients {
  using T = typename Config::dtype;
  static constexpr int threads = 128, vector = Config::aligned ? 8 : 1;
  using P = RowMajorPartition<1, threads * 8, 1, threads, vector>;

  static VIDRIAL_FN void run(Global<const T, 2, vector> d_out, Global<const T, 3, vector> products,
                             Global<T, 3, vector> d_products,
                             typename Config::function activation) {
    const auto [block, row] = unravel(blockIdx.x, ceil_div(d_out.size(1), P::cols));
    const auto own = [&](auto matrix) { return matrix.from(row, block * P::cols); };
    Fragment<T, P> loaded[3];
    load(loaded[0], own(products.matrix(0))), load(loaded[1], own(products.matrix(1)));
    load(loaded[2], own(d_out.matrix()));
    auto gate = convert<float>(loaded[0]), up = convert<float>(loaded[1]);
    const auto flow = convert<float>(loaded[2]);
    for_each_element<P>([&](Element e) {
      const auto activated = activation(gate[e]);
      gate[e] = flow[e] * up[e] * activated.derivative, up[e] = flow[e] * activated.value;
    });
    store(own(d_products.matrix(0)), convert<T>(gate));
    store(own(d_products.matrix(1)), convert<T>(up));
  }
};

}  // namespace vidrial::matmul
