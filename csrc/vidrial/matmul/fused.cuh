// An epilogue that puts each sum through a traced function of it, its row and its column.
#pragma once

#include <vidrial/matmul/epilogues.cuh>

namespace vidrial::matmul {

// Of a captured tensor whose dimensions RowDim and ColDim are indexed by just the row and the
// column. Either may be -1. The function takes these elements as further inputs, so that they can
// be loaded in aligned vectors of Width. A tile's padding repeats the tensor's edge.
template <class T, int RowDim, int ColDim, int Width>
struct DirectLoad {
  const abi::Tensor& raw;

  // `indices` gives the row and the column of a place in the fragment.
  template <class P>
  VIDRIAL_FN Fragment<float, P> load(auto&& indices) const {
    if constexpr (Width == 1) {
      Fragment<float, P> x;
      for_each_element<P>([&](Element e) { x[e] = float(*address(indices(place_of<P>(e)))); });
      return x;
    } else {
      using Stored = conditional_t<Width == 8, WidePartition<P::rows, 32>, P>;
      Fragment<T, Stored> x;
      detail::for_each_vector<Width, Stored>(x.values, [&](T* registers, Place p) {
        detail::read_vector<Width>(registers, address(indices(p)));
      });
      if constexpr (Width == 8) return convert<float>(in_pairs(x));
      else return convert<float>(x);
    }
  }

 private:
  VIDRIAL_FN const T* address(Place p) const {
    const T* at = static_cast<const T*>(raw.data);
    if constexpr (RowDim >= 0) at += min(p.row, raw.shape[RowDim] - 1) * raw.stride[RowDim];
    if constexpr (ColDim >= 0) {
      const unsigned col = min(p.col, raw.shape[ColDim] - Width);
      at += Width > 1 ? col : col * raw.stride[ColDim];
    }
    return at;
  }

  // The inverse of `widen`, for 32 columns.
  template <class Wide>
  static VIDRIAL_FN auto in_pairs(Fragment<T, Wide> wide) {
    Fragment<T, MmaPartition<Wide::rows, 32>> x;
    unroll<2>([&](int row) {
      uint32_t* run = wide.words() + 4 * row;
      detail::transpose_four_words(run);
      unroll<4>([&](int pair) { x.words()[2 * pair + row] = run[pair]; });
    });
    return x;
  }
};

// Plain writes the function's values, and with `keeps_sums` the sums too, for the backward.
template <class Config, class Plain>
struct Fused : Plain {
  using Function = typename Config::function;
  Plain kept;
  Function function;
  int matrix_rows;       // after so many, the function's rows start again
  const Integers<1>& k;  // of a BatchWithSomeK

  static VIDRIAL_FN Fused assemble(Plain out, Plain kept, Function function, int matrix_rows,
                                   const Integers<1>& k) {
    return {out, kept, function, matrix_rows, k};
  }
  VIDRIAL_FN void start() { Plain::start(), kept.start(); }

  // No branch lies between a value and its rounding, for a whole group of them would spill.
  template <class P>
  VIDRIAL_FN void write(const Task& task, Fragment<float, P>& sums, auto& shared,
                        int warpgroup) const {
    if (Config::fused_with_live_sizes && k.live_size(task.batch, 1) == 0) fill(sums, 0.f);
    if constexpr (Config::keeps_sums) kept.write(task, sums, shared, warpgroup);
    constexpr int cols = cute::gcd(P::cols, cute::max(64, Plain::group_cols));
    unroll<P::cols / cols>([&](int index) {
      const Task own = task.from({0, index * cols});
      auto group = col_group<cols>(sums, index);
      apply(own, group);
      if constexpr (Config::fused_with_live_sizes) zero_past_live(own, group);
      Plain::write(own, group, shared, warpgroup);
    });
  }

 private:
  // 32 columns at a time. The compiler starts as many of the later loads as it has registers for.
  template <class P>
  VIDRIAL_FN void apply(const Task& task, Fragment<float, P>& group) const {
    using Some = MmaPartition<P::rows, cute::min(32, P::cols)>;
    unroll<P::cols / Some::cols>([&](int i) {
      const auto indices = [&](Place p) { return indices_of(task.from(p).from({0, 32 * i})); };
      const auto with_loaded = [&](const auto&... loaded) {
        for_each_element<Some>([&](Element e) {
          const Place p = indices(place_of<Some>(e));
          float& x = group.values[i * Some::values + e.value];
          x = function(x, p.row, p.col, loaded[e]...).value;
        });
      };
      function.with_direct_loads(
          [&](const auto&... each) { with_loaded(each.template load<Some>(indices)...); });
    });
  }

  VIDRIAL_FN Place indices_of(const Task& element) const {
    if constexpr (requires { &Plain::place_in_output; }) return Plain::place_in_output(element);
    const auto [down, across] = element.corner;
    const unsigned row = Config::transposed_output ? across : down;
    return {int(row % matrix_rows), Config::transposed_output ? down : across};
  }
};

}  // namespace vidrial::matmul
