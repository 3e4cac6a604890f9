// From the chunks' sums to the state that each chunk meets, with the running sum in float32. The
// keys' sums run forwards. The queries' run backwards, and give the gradients of the states.
#pragma once

#include <vidrial/retention/features.cuh>
#include <vidrial/retention/gates.cuh>

namespace vidrial::retention {

// A thread carries eight features of one column. Nothing here depends on the sizes.
template <class Config>
struct Scan {
  static constexpr int threads = 256, chunks_together = 4;
  using P = RowMajorPartition<threads / block_size, pair_features, threads / block_size, block_size,
                              block_size>;

  // `sums`, `met` and `states` are (batch and head, chunk, pair and column, feature). `start` and
  // `end` are in the user's format. In the backward, `through` gets each warp's share of the
  // gradient that passes a whole chunk: its decay times <the forward's state, that of `met`>.
  static VIDRIAL_FN void run(Global<const bfloat16, 4, 8> sums, Global<const float, 4> start,
                             Global<const bfloat16, 4, 8> states, Global<bfloat16, 4, 8> met,
                             Global<float, 4> end, Global<float, 3> through, int columns,
                             Gates gates, Side side) {
    const auto [tile, state] = unravel(blockIdx.x, ceil_div(met.size(2), P::rows));
    const auto [head, batch] = unravel(state, gates.heads());
    const int row = tile * P::rows;
    const bool inside = row + P::origin().row < met.size(2);
    const auto [column, number] = unravel(row + P::origin().row, columns);
    const Pair pair = pair_at(number);
    // Calls f(element, place in a user's state, its coordinates) for each feature.
    const auto for_each_feature = [&](auto&& f) {
      for_each_element<P>([&](Element e) {
        const auto [w, u] = unravel(place_of<P>(e).col, block_size);
        const Pair at{pair.high * block_size + u, pair.low * block_size + w};
        if (inside) f(e, Place{number_of(at.high, at.low), column}, at);
      });
    };

    // A query counts a feature off the diagonal twice, and so does the gradient of a user's state.
    Fragment<float, P> carry;
    fill(carry, 0.f);
    if (start) {
      for_each_feature([&](Element e, Place p, Pair at) {
        carry[e] = start.matrix(batch, head)[p] / (side.keys ? 1 : copies_of(at));
      });
    }

    for (int first = 0; first < side.count; first += chunks_together) {
      const auto chunk_at = [&](int i) {
        return side.keys ? first + i : side.count - 1 - first - i;
      };
      Fragment<bfloat16, P> added[chunks_together], forward[chunks_together];
      float decays[chunks_together];
      unroll<chunks_together>([&](int i) {
        const int chunk = min(max(chunk_at(i), 0), side.count - 1);
        const unsigned own = chunk - side.chunks().begin;
        fill(added[i], bfloat16(0.f)), fill(forward[i], bfloat16(0.f));
        if (own < sums.size(1)) load(added[i], sums.matrix(state, own).from(row));
        if (states) load(forward[i], states.matrix(state, chunk).from(row));
        decays[i] = gates.decay(batch, head, {side.boundary(chunk), side.boundary(chunk + 1)});
      });
      unroll<chunks_together>([&](int i) {
        if (first + i >= side.count) return;
        const auto more = convert<float>(added[i]), other = convert<float>(forward[i]);
        Fragment<float, P> counted;
        float product = 0;
        for_each_element<P>([&](Element e) {
          counted[e] = carry[e] * copies_of(pair);
          carry[e] *= decays[i];
          product += carry[e] * other[e];
          carry[e] += more[e];
        });
        store(met.matrix(state, chunk_at(i)).from(row), convert<bfloat16>(counted));
        if (states) {
          const int warp = tile * (threads / warp_threads) + threadIdx.x / warp_threads;
          through.matrix(state)[Place{chunk_at(i), warp}] = sum_lanes(product);
        }
      });
    }

    if (end) {
      for_each_feature([&](Element e, Place p, Pair at) {
        if (at.low > at.high) return;
        end.matrix(batch, head)[p] = carry[e] * (side.keys ? 1 : copies_of(at));
      });
    }
  }
};

}  // namespace vidrial::retention
