// From the gradient of a traced epilogue's values to that of the sums, and to the terms of those of
// its captured tensors. Each warp has a tile. Where a load's index is the same for all its rows, or
// for all its columns, the warp adds up those terms.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::matmul {

// As Sum in ops/matmul/derivatives.py.
enum Summed { over_nothing, over_rows, over_cols };

// The tensors of terms, one for each of the function's partials.
template <int Count>
struct Terms : cuda::std::array<const abi::Tensor*, Count> {
  static VIDRIAL_FN Terms assemble(Terms<Count - 1> earlier, const Global<float, 3>& last) {
    Terms all;
    unroll<Count - 1>([&](int i) { all[i] = earlier[i]; });
    return all.back() = &last.raw, all;
  }
};

template <>
struct Terms<0> : cuda::std::array<const abi::Tensor*, 0> {
  static VIDRIAL_FN Terms assemble() { return {}; }
};

template <class Config>
struct EpilogueGradients {
  using T = typename Config::dtype;
  using Function = typename Config::function;
  static constexpr int warps = 4, threads = warps * warp_threads, vector = Config::aligned ? 8 : 1;
  static constexpr int tile_rows = Config::tile_rows, partials = Function::partials;
  using P = RowMajorPartition<4, Config::tile_cols, 1, warp_threads, vector>;
  using Row = RowMajorPartition<1, Config::tile_cols, 1, warp_threads, vector>;

  static VIDRIAL_FN void run(Global<const T, 3, vector> d_out, Global<const T, 3, vector> sums,
                             Global<T, 3, vector> d_sums, const Integers<1>& m,
                             const Integers<1>& n, Function function, int matrix_rows,
                             Terms<partials> terms) {
    const int rows = d_out.size(1), cols = d_out.size(2);
    const auto [across, down, batch] = unravel(blockIdx.x * warps + warp_index(),
                                               ceil_div(cols, P::cols), ceil_div(rows, tile_rows));
    if (batch >= d_out.size(0)) return;
    const int col = across * P::cols, end = min(rows, (down + 1) * tile_rows);
    const Place live{m.live_size(batch, rows), n.live_size(batch, cols)};
    const auto terms_of = [&](int i) { return Global<float, 3, vector>{*terms[i]}.matrix(batch); };

    cuda::std::array<Fragment<float, Row>, partials> totals = {};
#pragma unroll 1
    for (int row = down * tile_rows; row < end; row += P::rows) {
      const auto own = [&](auto tensor) { return tensor.matrix(batch).from(row, col); };
      Fragment<T, P> loaded[2] = {};
      load(loaded[0], own(d_out));
      if constexpr (Config::has_sums) load(loaded[1], own(sums));
      auto flow = convert<float>(loaded[0]);
      const auto x = convert<float>(loaded[1]);

      cuda::std::array<Fragment<float, P>, partials> found;
      for_each_element<P>([&](Element e) {
        const Place p{row + place_of<P>(e).row, col + place_of<P>(e).col};
        const auto at = function(x[e], unsigned(p.row) % matrix_rows, p.col);
        const bool is_live = p.row < live.row && p.col < live.col;
        unroll<partials>([&](int i) { found[i][e] = is_live ? flow[e] * at.partials[i] : 0; });
        flow[e] = is_live ? flow[e] * at.derivative : 0;
      });

      if constexpr (Config::has_d_sums) store(own(d_sums), convert<T>(flow));
      unroll<partials>([&](int i) {
        if (Function::summed(i) == over_nothing) {
          store(terms_of(i).from(row, col), found[i]);
        } else if (Function::summed(i) == over_cols) {
          store_rows<P>(terms_of(i).from(row, across), reduce_rows(found[i], Sum{}));
        } else {
          for_each_element<P>(
              [&](Element e) { totals[i].values[e.value % Row::values] += found[i][e]; });
        }
      });
    }
    unroll<partials>([&](int i) {
      if (Function::summed(i) == over_rows) store(terms_of(i).from(down, col), totals[i]);
    });
  }
};

}  // namespace vidrial::matmul
