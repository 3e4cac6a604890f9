// The queries' statistics, for a backward with no queries' pass to find them, as a fused one.
#pragma once

#include <vidrial/attention/statistics.cuh>

namespace vidrial::attention {

template <class Config>
struct Deltas {
  // As in the queries' pass, so that both add in one order and give the same bits.
  using P = WidePartition<mma_rows, Config::value_size>;
  static constexpr int threads = P::threads;
  using T = typename Config::dtype;
  template <class U>
  using Input = Global<const U, 4, Config::aligned ? cute::min(P::run, int(16 / sizeof(U))) : 1>;

  static VIDRIAL_FN void run(Input<T> out, Input<int8_t> remainder, Input<T> d_out,
                             const StatisticsTensors& statistics) {
    // Heads come first, for in most models they are neighbours in memory.
    const auto [head, tile, batch] =
        unravel(blockIdx.x, out.size(1), ceil_div(out.size(2), P::rows));
    const Work work{batch, head, tile * P::rows};
    const auto own = [&](const auto& x) { return x.matrix(batch, head).from(work.row); };
    statistics.complete<P>(work, AllRows{out.size(2)},
                           [&] { return row_products<P>(own(out), own(remainder), own(d_out)); });
  }
};

}  // namespace vidrial::attention
