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

  // A relative bias stays the same along a diagonal, and a bucket often holds a whole tile.
  template <class P, class Offsets>
  VIDRIAL_FN void add_by_diagonals(const Fragment<float, P>& terms, Offsets&& offset_of) {
    const auto element = [](int value) { return Element{value, P::slot_of(value)}; };
    const int first = uniform(offset_of(element(0)));
    float at_first = 0;
    const auto take = [&](int offset, float term) {
      if (any_lane(offset != first)) add_along_diagonal(offset, term);
      else at_first += term;
    };
    for_each_element<P>([&](Element e) {
      const int next = e.value + next_row + next_col;
      if (e.slot == 0 && next < P::values) {
        const int offset = offset_of(e), other = offset_of(element(next));
        take(offset, terms[e] + (offset == other ? terms[element(next)] : 0));
        if (offset != other) add(other, terms[element(next)]);
      } else if (e.slot == 0 || e.value < next_col) {
        take(offset_of(e), terms[e]);
      }
    });
    add_in_warp(first, at_first);
  }

 private:
  static constexpr int next_row = 2, next_col = 4;  // how many values on, 8 rows or columns lie
  static constexpr int next_on_diagonal = 9;        // how many lanes on, two rows and columns lie

  VIDRIAL_FN void add(int offset, float term) {
    if (offset >= 0 && term != 0) atomicAdd(sums + offset, term);
  }

  VIDRIAL_FN void add_in_warp(int offset, float term) {
    if (any_lane(offset != uniform(offset))) return add(offset, term);
    term = sum_lanes(term);
    add(offset, lane_index() ? 0 : term);
  }

  VIDRIAL_FN void add_along_diagonal(int offset, float term) {
    unroll<2>([&](int bit) {
      const bool gives = lane_index() >> bit & 1;
      const unsigned partner = lane_index() + (gives ? -1 : 1) * (next_on_diagonal << bit);
      const float other = __shfl_sync(~0u, term, partner % warp_threads);
      if (__shfl_sync(~0u, offset, partner % warp_threads) == offset && partner < warp_threads)
        term = gives ? 0 : term + other;
    });
    add(offset, term);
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
