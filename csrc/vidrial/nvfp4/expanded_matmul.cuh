// The plain, grouped and dual GEMM on weights that were expanded to 16 bits ahead of it. Those lack
// their global scales, so that they are exact.
#pragma once

#include <vidrial/matmul/dual.cuh>
#include <vidrial/nvfp4/format.cuh>
#include <vidrial/nvfp4/tile_scheduler.cuh>

namespace vidrial::nvfp4 {

// Puts the global scales on the sums, and adds a bias if there is one, before Plain writes them. A
// second weight has the right half of the sums.
template <class Config, class Plain>
struct Scaled : Plain {
  using Bias = conditional_t<Config::float_bias, float, typename Config::dtype>;
  GlobalScales scales;
  const Global<const Bias, 2>& biases;  // a contiguous row for each expert

  static VIDRIAL_FN Scaled assemble(Plain plain, GlobalScales scales,
                                    const Global<const Bias, 2>& biases) {
    return {plain, scales, biases};
  }

  template <class P>
  VIDRIAL_FN void write(const matmul::Task& task, Fragment<float, P>& sums, auto& shared,
                        int warpgroup) const {
    const float2 scale = scales.of_weights(task.batch);
    PerRow<float, P> left, right;
    for_each_row<P>([&](Element e) {
      const float of_row = scales.rows ? scales.of_row(task.corner.row + place_of<P>(e).row) : 1;
      left[e] = scale.x * of_row, right[e] = scale.y * of_row;
    });
    if constexpr (Config::dual) {
      for_each_element<P>(
          [&](Element e) { sums[e] *= e.value < P::values / 2 ? left[e] : right[e]; });
      Plain::write(task, sums, shared, warpgroup);
    } else {  // a group at a time and with no branch, or the sums would spill
      constexpr int cols = cute::max(32, Config::staged_cols);
      const auto own = biases.row(task.batch).from(0, task.corner.col + P::origin().col);
      const int live = biases ? own.cols : 0;
      unroll<P::cols / cols>([&](int index) {
        auto group = matmul::col_group<cols>(sums, index);
        for_each_element<typename decltype(group)::Partition>([&](Element e) {
          const int col = index * cols + P::offset(e.value).col;
          group[e] = group[e] * left[e] + float(col < live ? own.origin[col] : Bias(0.f));
        });
        Plain::write(task.from({0, index * cols}), group, shared, warpgroup);
      });
    }
  }
};

template <class C>
VIDRIAL_FN auto expanded_matmul() {
  using namespace matmul;
  if constexpr (C::dual) {
    return GemmFor<HalfAsWide<C>, GateAndUp<C>, Scaled<C, Gated<HalfAsWide<C>>>, Whole>{};
  } else {
    using Rows = conditional_t<C::float_output, FloatRows<C, true>, ByRows<C, true>>;
    return GemmFor<C, TwoMatrices<C>, Scaled<C, Rows>, Experts>{};
  }
}

template <class C>
using ExpandedMatmul = decltype(expanded_matmul<C>());

}  // namespace vidrial::nvfp4
