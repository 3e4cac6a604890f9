// From the chunks' sums to the state that each chunk reads, with the running sum in float32. The
// keys' sums run forwards. The queries' run backwards, and give the gradients of the states.
#pragma once

#include <vidrial/retention/features.cuh>
#include <vidrial/retention/gates.cuh>

namespace vidrial::retention {

// A block carries half the features of one pair, and a thread eight of them in one column.
template <class Config>
struct Scan {
  static constexpr bool keys = Config::keys;
  static constexpr int size = Config::value_size, width = pair_features / 2;
  static constexpr int lanes = width / block_size, threads = size * lanes;
  static constexpr int warps = threads / warp_threads, blocks_per_sm = 512 / threads;
  static constexpr int chunks_together = keys ? 4 : 3;
  using P = RowMajorPartition<size, width, size, lanes, block_size>;

  struct Shared {
    alignas(16) float moved[2][warps][width];
  };

  // A thread's column, and the last one. Forwards every thread has the last. Backwards only the
  // threads of column 0 do, and the others have zeros.
  template <class T>
  struct Columns {
    Fragment<T, P> own, last;
  };

  // `sums`, `chunk_states` and `states` are (batch and head, chunk, pair, column, feature). `start`
  // and `end` are in the user's format, whose center is 0. In the backward, `through` gets each
  // warp's share of the gradient that passes a whole chunk: its decay times <the forward's state,
  // `chunk_states`>.
  static VIDRIAL_FN void run(Shared& shared, Global<const bfloat16, 5, 8> sums,
                             Global<const float, 4> start, Global<const bfloat16, 5, 8> states,
                             Global<bfloat16, 5, 8> chunk_states, Global<float, 4> end,
                             Global<float, 3> through, Global<const float, 4> centers,
                             Global<const int, 3> starts, Gates gates, Side side) {
    const auto [half, number, state] = unravel(blockIdx.x, 2, chunk_states.size(2));
    const auto [head, batch] = unravel(state, gates.heads());
    const int column = P::origin().row, first_feature = half * width;
    const Pair pair = pair_at(number);
    // Calls f(element, its row in a user's state, its coordinates) for each feature.
    const auto for_each_feature = [&](auto&& f) {
      for_each_element<P>([&](Element e) {
        const auto [w, u] = unravel(first_feature + place_of<P>(e).col, block_size);
        const Pair at{pair.high * block_size + u, pair.low * block_size + w};
        f(e, number_of(at.high, at.low), at);
      });
    };
    const auto load_columns = [&](Columns<bfloat16>& x, const auto& from, int chunk) {
      const auto matrix = from.matrix(state, chunk, number).from(0, first_feature);
      load(x.own, matrix);
      load(x.last,
           keys ? from.row(state, chunk, number, size).from(0, first_feature) : matrix.from(size));
    };

    // A query counts a feature off the diagonal twice, and so does the gradient of a user's state.
    Columns<float> carry;
    fill(carry.own, 0.f), fill(carry.last, 0.f);
    if (start && !(keys && gates.decay(batch, head, {0, 1}) == 0)) {
      for_each_feature([&](Element e, int row, Pair at) {
        const float share = keys ? 1 : 1 / copies_of(at);
        carry.own[e] = start.matrix(batch, head)[{row, column}] * share;
        if (keys || column == 0) carry.last[e] = start.matrix(batch, head)[{row, size}] * share;
      });
    }
    const auto center_at = [&](int index) { return centers.matrix(batch, head)[{index, column}]; };
    float center = 0;
    int buffer = 0;
    const auto recenter = [&](float next) {
      move_center(carry, next - center, shared.moved[buffer]);
      center = next, buffer ^= 1;
    };
    recenter(center_at(keys ? 0 : side.count));

    for (int first = 0; first < side.count; first += chunks_together) {
      const auto chunk_at = [&](int i) { return keys ? first + i : side.count - 1 - first - i; };
      Columns<bfloat16> added[chunks_together], forward[chunks_together];
      float decays[chunks_together], next_centers[chunks_together];
      unroll<chunks_together>([&](int i) {
        const int chunk = min(max(chunk_at(i), 0), side.count - 1);
        const unsigned active = chunk - side.chunks().begin;
        fill(added[i].own, bfloat16(0.f)), fill(added[i].last, bfloat16(0.f));
        forward[i] = added[i];
        if (active < sums.size(1)) load_columns(added[i], sums, active);
        if (!keys && states) load_columns(forward[i], states, chunk);
        next_centers[i] = center_at(chunk + keys);
        decays[i] = gates.decay(batch, head, {side.boundary(chunk), side.boundary(chunk + 1)});
        if (starts.row(batch, head)[{0, chunk}] >= 0) decays[i] = 0;
      });
      unroll<chunks_together>([&](int i) {
        if (first + i >= side.count) return;
        const bool forgets = decays[i] == 0;  // even a NaN
        const auto store_and_decay = [&](Fragment<float, P>& x, int first_column) {
          Fragment<float, P> counted;
          for_each_element<P>([&](Element e) {
            counted[e] = x[e] * copies_of(pair);
            x[e] = forgets ? 0 : x[e] * decays[i];
          });
          store(chunk_states.matrix(state, chunk_at(i), number).from(first_column, first_feature),
                convert<bfloat16>(counted));
        };
        store_and_decay(carry.own, 0), store_and_decay(carry.last, size);
        recenter(next_centers[i]);

        float product = 0;
        const auto add = [&](Fragment<float, P>& x, const auto& sum, const auto& of_forward) {
          const auto more = convert<float>(sum), other = convert<float>(of_forward);
          for_each_element<P>([&](Element e) { product += x[e] * other[e], x[e] += more[e]; });
        };
        add(carry.own, added[i].own, forward[i].own);
        add(carry.last, added[i].last, forward[i].last);
        if (!keys && states) {
          const int warp = (2 * number + half) * warps + threadIdx.x / warp_threads;
          through.matrix(state)[Place{chunk_at(i), warp}] = sum_lanes(forgets ? 0 : product);
        }
      });
    }

    if (end) {
      recenter(0);
      for_each_feature([&](Element e, int row, Pair at) {
        if (at.low > at.high) return;
        const float copies = keys ? 1 : copies_of(at);
        end.matrix(batch, head)[{row, column}] = carry.own[e] * copies;
        if (column == 0) end.matrix(batch, head)[{row, size}] = carry.last[e] * copies;
      });
    }
  }

 private:
  // A state's columns lose `step` times the last one. In its gradient, the last column gains `step`
  // times each of the others. Calls alternate between two buffers, so that one barrier is enough.
  static VIDRIAL_FN void move_center(Columns<float>& carry, float step,
                                     float (&moved)[warps][width]) {
    if constexpr (keys) {
      for_each_element<P>([&](Element e) { carry.own[e] -= step * carry.last[e]; });
    } else {
      for_each_element<P>([&](Element e) {
        float x = step * carry.own[e];
        unroll<3>([&](int bit) { x += __shfl_xor_sync(~0u, x, lanes << bit); });
        if (lane_index() < lanes) moved[threadIdx.x / warp_threads][place_of<P>(e).col] = x;
      });
      __syncthreads();
      if (P::origin().row != 0) return;
#pragma unroll 2
      for (int warp = 0; warp < warps; ++warp) {
        for_each_element<P>([&](Element e) { carry.last[e] += moved[warp][place_of<P>(e).col]; });
      }
    }
  }
};

}  // namespace vidrial::retention
