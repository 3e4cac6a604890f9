// The center of each state, and the last document's start in each chunk of keys.
//
// The output is a weighted mean, so a state may hold v - center in place of v. An offset that the
// values share then takes none of bfloat16's bits. A center depends only on keys that its state
// holds, so no later token and no earlier document changes the rounding.
#pragma once

#include <vidrial/retention/features.cuh>
#include <vidrial/retention/gates.cuh>
#include <vidrial/retention/warp_row.cuh>

namespace vidrial::retention {

// A block finds one center: the mean of the latest values, by the weights that they get on average.
template <class Config>
struct FindCenters {
  using T = typename Config::dtype;
  using Values = WarpRow<Config::value_size>;
  static constexpr int threads = 256, warps = threads / warp_threads;

  struct Shared {
    float sums[warps][Config::value_size], totals[warps];
    int starts[warps];
  };

  // Center m is that of the state before chunk m. A start is -1 where no gate is closed.
  static VIDRIAL_FN void run(Shared& shared, Global<const T, 4> k, Global<const T, 4> v,
                             Global<const float, 3> log_g, Global<const float, 4> initial,
                             Global<float, 4> centers, Global<int, 3> starts, float unit,
                             Gates gates, Side side) {
    const auto [head, index, batch] = unravel(blockIdx.x, k.size(1), side.count + 1);
    const int warp = warp_index();
    Values sums;
    float total = 0;
    if (index > 0) {
      const Range rows = side.rows(index - 1);
      const int start = last_closed(shared, log_g.row(batch, head), unit, rows);
      if (threadIdx.x == 0) starts.row(batch, head)[{0, index - 1}] = start;
      const int first = max(max(rows.begin, start), rows.end - Config::tokens);
#pragma unroll 4
      for (int row = first + warp; row < rows.end; row += warps) {
        const auto key = WarpRow<Config::head_size>::of(k.matrix(batch, head), row);
        const auto value = Values::of(v.matrix(batch, head), row);
        const float weight = gates.decay(batch, head, {row + 1, rows.end}) * key.dot(key);
        sums.add(value, weight), total += weight;
      }
    } else if (initial) {
      const auto state = initial.matrix(batch, head);
      for (int a = warp; a < Config::head_size; a += warps) {
        sums.add(Values::of(state, number_of(a, a)));
        total += state[{number_of(a, a), Config::value_size}];
      }
    }

    unroll<Values::count>([&](int i) { shared.sums[warp][Values::column(i)] = sums.values[i]; });
    if (lane_index() == 0) shared.totals[warp] = total;
    __syncthreads();
    const int column = threadIdx.x;
    if (column >= Config::value_size) return;
    float sum = 0, weight = 0;
    unroll<warps>([&](int i) { sum += shared.sums[i][column], weight += shared.totals[i]; });
    // Any center is right as long as its differences from others are finite.
    const float mean = sum / weight;
    centers.matrix(batch, head)[{index, column}] = fabsf(mean) < 1e30f ? mean : 0;
  }

 private:
  // `log_g` has no columns if it is None.
  static VIDRIAL_FN int last_closed(Shared& shared, GlobalView<const float, 1> log_g, float unit,
                                    Range rows) {
    int start = -1;
    for (int row = rows.begin + threadIdx.x; row < min(rows.end, log_g.cols); row += threads) {
      if (is_closed(log_g[{0, row}], unit)) start = row;
    }
    start = __reduce_max_sync(~0u, start);
    if (lane_index() == 0) shared.starts[threadIdx.x / warp_threads] = start;
    __syncthreads();
    unroll<warps>([&](int i) { start = max(start, shared.starts[i]); });
    return start;
  }
};

}  // namespace vidrial::retention
