// How the warpgroup that finds a tile's weights hands them to the one with the output's other half.
#pragma once

#include <vidrial/attention/softmax.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

// Warpgroup 0 sends, and warpgroup 1 receives the same things in the same order.
template <class T, int KeyTile>
class WeightExchange {
  using Weights = MmaFragment<T, KeyTile>;
  using P = typename Weights::Partition;
  using Rows = PerRow<float, P>;

 public:
  // Aligned as the widest tiles are, so that its size does not depend on its neighbours.
  struct alignas(1024) Shared {
    SharedTile<T, mma_rows, KeyTile> weights;
    float columns[2][mma_rows];
  };

  VIDRIAL_FN WeightExchange(Shared& shared, int warpgroup) : shared(shared), turn(warpgroup) {}

  // With the factors by which the softmax has just rescaled its rows.
  VIDRIAL_FN void send(const Weights& weights, const OnlineSoftmax<P>& softmax) const {
    Accumulator<8> ones;
    fill(ones, 1.f);
    softmax.rescale(ones);
    turn.wait();
    store(shared.weights.view(), weights), put(0, first_column(ones));
    turn.arrive();
  }

  // Rescales the output likewise.
  template <class Output>
  VIDRIAL_FN void receive(Weights& weights, Output& output) const {
    turn.wait();
    const Rows factors = get(0);
    load(weights, shared.weights.view());
    turn.arrive();
    bool moved = false;
    for_each_row<P>([&](Element row) { moved |= factors[row] != 1; });
    if (any_lane(moved)) scale_rows(output, factors);
  }

  VIDRIAL_FN void send(const RowSums<P::slots>& sums) const {
    turn.wait();
    put(0, sums.running_max), put(1, sums.total);
    turn.arrive();
  }

  VIDRIAL_FN RowSums<P::slots> receive_sums() const {
    turn.wait();
    const RowSums<P::slots> sums{get(0), get(1)};
    turn.arrive();
    return sums;
  }

 private:
  static VIDRIAL_FN Rows first_column(const Accumulator<8>& x) {
    Rows rows;
    for_each_row<Accumulator<8>::Partition>([&](Element row) { rows[row] = x[row]; });
    return rows;
  }

  VIDRIAL_FN void put(int column, const Rows& x) const {
    if (P::origin().col != 0) return;
    for_each_row<P>([&](Element row) { shared.columns[column][place_of<P>(row).row] = x[row]; });
  }

  VIDRIAL_FN Rows get(int column) const {
    Rows x;
    for_each_row<P>([&](Element row) { x[row] = shared.columns[column][place_of<P>(row).row]; });
    return x;
  }

  Shared& shared;
  PingPong<2> turn;
};

// Each warpgroup finds the weights for itself.
struct NoExchange {
  struct Shared {};

  VIDRIAL_FN NoExchange(Shared&, int /*warpgroup*/) {}
  VIDRIAL_FN void send(const auto&...) const {}
};

}  // namespace vidrial::attention
