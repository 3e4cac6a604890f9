// The gradients of the tensors that a traced score mod has captured, from a queries' pass. Atomic
// additions are what costs, so terms that go to one place are first summed in registers.
#pragma once

#include <cuda/std/utility>
#include <vidrial/attention/score_mod.cuh>
#include <vidrial/core/reduce.cuh>

namespace vidrial::attention {

class CapturedGradient {
 public:
  VIDRIAL_FN explicit CapturedGradient(float* sums) : sums(sums) {}

  // The places of a row's terms, or a column's, are known to be equal.
  template <class P, class Offsets>
  VIDRIAL_FN void add_by_rows(const Fragment<float, P>& terms, Offsets&& offset_of) {
    const auto total = reduce_rows(terms, Sum{});
    for_each_row<P>([&](Element e) { add_in_warp(offset_of(e), P::origin().col ? 0 : total[e]); });
  }

  template <class P, class Offsets>
  VIDRIAL_FN void add_by_columns(const Fragment<float, P>& terms, Offsets&& offset_of) {
    for_each_element<P>([&](Element e) {
      if (e.slot > 0) return;
      float total = terms[e] + terms.values[e.value + next_row];
      unroll<5>([&](int bit) {
        if (!(P::row_sharing_bits >> bit & 1)) total += __shfl_xor_sync(~0u, total, 1 << bit);
      });
      add(offset_of(e), P::origin().row % 8 ? 0 : total);
    });
  }

  // Follows a thread's diagonals, along which a relative bias stays the same. Far from the main
  // one, a bucket usually holds the whole tile.
  template <class P, class Offsets>
  VIDRIAL_FN void add_by_diagonals(const Fragment<float, P>& terms, Offsets&& offset_of) {
    int64_t place = -1;
    float total = 0;
    const auto take = [&](int value) {
      if (value < 0 || value >= P::values) return;
      const Element e{value, P::slot_of(value)};
      const int64_t offset = offset_of(e);
      if (offset != place) add(place, total), total = 0;
      place = offset, total += terms[e];
    };
    unroll<P::values / next_col + 1>([&](int group) {
      unroll<next_row>(
          [&](int i) { take((group - 1) * next_col + i), take(group * next_col + next_row + i); });
    });
    add_in_warp(place, total);
  }

 private:
  static constexpr int next_row = 2, next_col = 4;  // how many values on, 8 rows or columns lie

  VIDRIAL_FN void add(int64_t offset, float term) {
    if (offset >= 0 && term != 0) atomicAdd(sums + offset, term);
  }

  VIDRIAL_FN void add_in_warp(int64_t offset, float term) {
    if (any_lane(offset != __shfl_sync(~0u, offset, 0))) return add(offset, term);
    term = sum_lanes(term);
    add(offset, lane_index() ? 0 : term);
  }

  float* sums;
};

// `results` are the mod's, and `gradients` are those of the new scores.
template <class Function, class P, class Results, class Tile>
VIDRIAL_FN void add_captured_gradients(float* sums, const Function& function,
                                       const Fragment<float, P>& gradients, const Results& results,
                                       const Tile& tile, int live_rows) {
  const auto add_load = [&]<int Load>(Int<Load>) {
    Fragment<float, P> terms;
    for_each_element<P>([&](Element e) {
      const bool counts = place_of<P>(e).row < live_rows && gradients[e] != 0;
      terms[e] = counts ? gradients[e] * results[e].partials[Load] : 0;
    });
    const auto offset_of = [&](Element e) {
      const Position at = tile.template position<P>(e);
      return function.template gradient_offset<Load>(results[e].input, at.batch, at.head, at.query,
                                                     at.key);
    };
    constexpr int score = 1, query = 8, key = 16, inputs = Function::inputs_of_load[Load];
    CapturedGradient gradient(sums);
    if constexpr (!(inputs & (score | key))) gradient.add_by_rows(terms, offset_of);
    else if constexpr (!(inputs & (score | query))) gradient.add_by_columns(terms, offset_of);
    else gradient.add_by_diagonals(terms, offset_of);
  };
  [&]<int... Load>(cuda::std::integer_sequence<int, Load...>) {
    (add_load(Int<Load>{}), ...);
  }(cuda::std::make_integer_sequence<int, Function::partials>{});
}

}  // namespace vidrial::attention
