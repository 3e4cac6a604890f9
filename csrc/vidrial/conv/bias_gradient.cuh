// The sums of a matrix's columns. Each block adds up some of the rows, and the last to finish adds
// up the blocks' sums, always in one order.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::conv {

template <class Config>
struct BiasGradient {
  using T = typename Config::dtype;
  static constexpr int threads = 256, cols = Config::block_cols, piece = 8;
  static constexpr int rows = threads * piece / cols, together = 8;
  static constexpr bool starts_early = true;
  using P = RowMajorPartition<rows, cols, rows, cols / piece, piece>;

  struct Shared {
    float sums[rows][cols];
  };

  // `d_out` is (groups, pixels, channels), and `partials` (bands of columns, parts, cols).
  static VIDRIAL_FN void run(Shared& shared, Global<const T, 3, piece> d_out, Global<T, 2> d_bias,
                             Global<float, 3, 4> partials, Counters counters) {
    const int parts = partials.size(1);
    const auto [band, part] = unravel(blockIdx.x, partials.size(0));
    const auto [across, group] = unravel(band, ceil_div(d_bias.size(1), cols));
    const Counter counter(counters, band, parts);
    const Place own{0, int(threadIdx.x)};

    arch::wait_for_earlier_kernels();
    if (threadIdx.x == 0) counter.open();
    const float partial = total<T>(shared, d_out.matrix(group).from(0, across * cols), part, parts);
    if (own.col < cols) partials.matrix(band).from(part)[own] = partial;
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && counter.arrive())) return;
    const float sum = total<float>(shared, partials.matrix(band), 0, 1);
    const auto to = d_bias.matrix().from(group, across * cols);
    if (own.col < cols && to.contains(own)) to[own] = T(sum);
  }

 private:
  // Over every `parts`-th stretch of rows. The first threads get a column each.
  template <class Value>
  static VIDRIAL_FN float total(Shared& shared, auto matrix, int part, int parts) {
    Fragment<float, P> sums = {};
#pragma unroll 1
    for (int row = part * together * rows; row < matrix.rows; row += parts * together * rows) {
      Fragment<Value, P> loaded[together];
      unroll<together>([&](int i) { load(loaded[i], matrix.from(row + i * rows)); });
      unroll<together>([&](int i) {
        const auto terms = convert<float>(loaded[i]);
        for_each_element<P>([&](Element e) { sums[e] += terms[e]; });
      });
    }
    for_each_element<P>(
        [&](Element e) { shared.sums[place_of<P>(e).row][place_of<P>(e).col] = sums[e]; });
    __syncthreads();
    float sum = 0;
    if (threadIdx.x < cols) unroll<rows>([&](int row) { sum += shared.sums[row][threadIdx.x]; });
    return sum;
  }
};

}  // namespace vidrial::conv
