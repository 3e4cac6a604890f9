// Sums of gates, as base-2 logarithms of the degree's root of the decay. They have two levels, so
// that the difference of two is accurate at any length.
#pragma once

#include <vidrial/retention/chunks.cuh>

namespace vidrial::retention {

// exp2 gives 0 from here down, so a lower gate can count as this one, and no sum is infinite.
inline constexpr float closed_gate = -160;

VIDRIAL_FN bool is_closed(float log_g, float unit) { return log_g * unit < closed_gate; }

struct Gates {
  const Global<const float, 3>& within;  // up to each token, from the start of its tile
  const Global<const double, 3>& bases;  // before each tile

  static VIDRIAL_FN Gates assemble(const Global<const float, 3>& within,
                                   const Global<const double, 3>& bases) {
    return {within, bases};
  }

  VIDRIAL_FN int heads() const { return within.size(1); }
  VIDRIAL_FN double base(int batch, int head, int token) const {
    return bases.row(batch, head)[{0, token / mma_rows}];
  }
  VIDRIAL_FN double before(int batch, int head, int token) const {
    const int last = max(token - 1, 0);
    const double sum = base(batch, head, last) + within.row(batch, head)[{0, last}];
    return token > 0 ? sum : 0;
  }

  // At degree 2, the product of these tokens' gates.
  VIDRIAL_FN float decay(int batch, int head, Range tokens) const {
    return fast_exp2(2 *
                     float(before(batch, head, tokens.end) - before(batch, head, tokens.begin)));
  }

  template <class P>
  VIDRIAL_FN auto of_rows(int batch, int head, int row) const {
    return load_rows<P>(within.column(batch, head).from(row));
  }

  // Turns the sums within one tile into the decay between each token and the state that it reads or
  // adds to.
  template <class Rows>
  VIDRIAL_FN Rows decays(Rows sums, const Side& side, int batch, int head, int row) const {
    const int state = side.boundary(side.chunk_of(row) + side.keys);
    const float offset = base(batch, head, row) - before(batch, head, state);
    for (float& x : sums.values) x = fast_exp2((side.keys ? -2 : 2) * (x + offset));
    return sums;
  }
};

// A warp sums one tile. It puts the total where a running sum turns it into the next tile's base.
// A gate of NaN or inf makes only its own sum NaN, and so acts as a key of NaN would.
template <class Config>
struct SumGates {
  static constexpr int threads = 256;
  using P = RowMajorPartition<1, mma_rows, 1, warp_threads, 2>;

  static VIDRIAL_FN void run(Global<const float, 3> log_g, float unit, Global<float, 3, 2> within,
                             Global<double, 3> totals) {
    const auto [head, tile, batch] = unravel(blockIdx.x * (threads / warp_threads) + warp_index(),
                                             within.size(1), totals.size(2) - 1);
    if (batch >= within.size(0)) return;
    Fragment<float, P> gates;
    load(gates, log_g.row(batch, head).from(0, tile * mma_rows));
    bool valid[P::values];
    unroll<P::values>([&](int i) {
      float& x = gates.values[i];
      valid[i] = x * unit <= -closed_gate;
      x = valid[i] ? fmaxf(x * unit, closed_gate) : 0;
    });

    auto& [first, second] = gates.values;
    second += first;
    unroll<5>([&](int bit) {
      const float earlier = __shfl_up_sync(~0u, second, 1 << bit);
      if (lane_index() >= 1 << bit) first += earlier, second += earlier;
    });
    if (lane_index() == warp_threads - 1) totals.row(batch, head)[{0, tile + 1}] = second;
    if (tile == 0) totals.row(batch, head)[{0, 0}] = 0;
    unroll<P::values>([&](int i) { gates.values[i] = valid[i] ? gates.values[i] : not_a_number; });
    store(within.row(batch, head).from(0, tile * mma_rows), gates);
  }
};

}  // namespace vidrial::retention
