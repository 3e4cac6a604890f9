// A few tokens against a user's state, all in float32: the decode step, and the two ends of a
// sequence. A user's state cannot lag, so the tokens next to it need more than bfloat16 features.
#pragma once

#include <vidrial/retention/features.cuh>
#include <vidrial/retention/gates.cuh>

namespace vidrial::retention {

// One pass over a state, a slab of rows at a time. Queries read it as it was, and Keys are added.
// Each thread keeps to one column, and neighbouring threads to neighbouring addresses.
template <class Config, int Queries, int Keys>
struct StateWalk {
  static constexpr int size = Config::head_size, columns = Config::value_size + 1;
  static constexpr int rows = pairs_below(size), vectors = Queries + Keys;
  static constexpr int lines = 512 / Config::value_size, depth = 16, slab = lines * depth;
  static constexpr int threads = round_up(lines * columns, warp_threads);

  struct Shared {
    alignas(16) float features[vectors][lines][depth];
    float tokens[vectors][size];
    float partial[lines][columns];
  };

  Shared& shared;
  const int column = threadIdx.x % columns, line = threadIdx.x / columns;
  float sums[Queries + !Queries] = {};
  float values[Keys + !Keys];

  // The queries come first. Rows past the view's edge are zero.
  template <class View>
  VIDRIAL_FN void load_tokens(View from, int first, int count) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count * size; i += threads) {
      const Place p{i / size, i % size};
      shared.tokens[first + p.row][p.col] = from.contains(p) ? float(from[p]) : 0;
    }
  }

  template <class View>
  VIDRIAL_FN float value_of(View v, int key) const {
    return key >= v.rows ? 0 : column < v.cols ? float(v[{key, column}]) : 1;
  }

  // The state must be contiguous, for run-time strides would triple the instructions.
  template <class Cell>
  VIDRIAL_FN void walk(GlobalView<Cell, 1> state, float decay, int part, int parts) {
    state.row_stride = columns, state.col_stride = 1;
    for (int first = part * slab; first < rows; first += parts * slab) {
      const auto own = state.from(first + line, column);
      const int live = line < lines ? rows - first - line : 0;
      float cells[depth];
      unroll<depth>([&](int i) { cells[i] = i * lines < live ? own[{i * lines, 0}] : 0; });
      make_features(first);
      if (line >= lines) continue;

      unroll<Queries>([&](int query) {
        unroll<depth>([&](int i) { sums[query] += shared.features[query][line][i] * cells[i]; });
      });
      if constexpr (Keys > 0) {
        for (float& cell : cells) cell *= decay;
        unroll<Keys>([&](int key) {
          const float* features = shared.features[Queries + key][line];
          unroll<depth>([&](int i) { cells[i] += features[i] * values[key]; });
        });
        unroll<depth>([&](int i) {
          if (i * lines < live) own[{i * lines, 0}] = cells[i];
        });
      }
    }
  }

  // One thread of each column calls f(query, sum).
  template <class F>
  VIDRIAL_FN void for_each_sum(F&& f) {
    unroll<Queries>([&](int query) {
      if (line < lines) shared.partial[line][column] = sums[query];
      __syncthreads();
      if (line == 0) {
        float sum = 0;
        unroll<lines>([&](int i) { sum += shared.partial[i][column]; });
        f(query, sum);
      }
      __syncthreads();
    });
  }

 private:
  VIDRIAL_FN void make_features(int first) {
    __syncthreads();
    const int row = threadIdx.x % slab;
    const Pair at = pair_at(min(first + row, rows - 1));
    constexpr int together = threads / slab;
#pragma unroll 1
    for (int i = threadIdx.x / slab; i < vectors && threadIdx.x < together * slab; i += together) {
      shared.features[i][row % lines][row / lines] =
          shared.tokens[i][at.high] * shared.tokens[i][at.low] * (i < Queries ? copies_of(at) : 1);
    }
    __syncthreads();
  }
};

// Blocks share a state's slabs, and the last one to finish writes the group's output.
template <class Config>
struct Step {
  using T = typename Config::dtype;
  using Walk = StateWalk<Config, Config::group, 1>;
  using Shared = typename Walk::Shared;
  static constexpr int threads = Walk::threads, group = Config::group;
  static constexpr int blocks_per_sm = group <= 8 ? 2 : 1;

  // Tokens are (batch, head, size), and `partial` (batch and key head, part, member, column).
  static VIDRIAL_FN void run(Shared& shared, Global<const T, 3> q, Global<const T, 3> k,
                             Global<const T, 3> v, Global<const float, 2> log_g,
                             Global<float, 4> state, Global<T, 3> out, Global<float, 4> partial,
                             Counters counters) {
    const int parts = partial.size(1);
    const auto [part, index] = unravel(blockIdx.x, parts);
    const auto [head, batch] = unravel(index, k.size(1));
    const Counter counter(counters, index);
    if (threadIdx.x == threads - 1) counter.open();

    Walk walk{shared};
    const auto values = v.matrix(batch).from(head);
    const float decay = log_g ? expf(log_g.row(batch)[{0, head}]) : 1;
    walk.values[0] = walk.value_of(values, 0);
    walk.load_tokens(q.matrix(batch).from(head * group), 0, group);
    walk.load_tokens(k.matrix(batch).from(head), group, 1);
    walk.walk(state.matrix(batch, head), decay, part, parts);
    walk.for_each_sum(
        [&](int member, float sum) { partial.matrix(index, part)[{member, walk.column}] = sum; });
    if (!__syncthreads_or(threadIdx.x == threads - 1 && counter.leave(parts))) return;

    // The token's own weight is squared directly, so it is exact however small it is.
    constexpr int pieces = Config::value_size / warp_threads;
    for (int task = warp_index(); task < group * pieces; task += threads / warp_threads) {
      const int member = task / pieces, column = task % pieces * warp_threads + lane_index();
      float score = 0, numerator = 0, denominator = 0;
      for (int i = lane_index(); i < Walk::size; i += warp_threads) {
        score += shared.tokens[member][i] * shared.tokens[group][i];
      }
#pragma unroll 8
      for (int other = 0; other < parts; ++other) {
        numerator += partial.matrix(index, other)[{member, column}];
        denominator += partial.matrix(index, other)[{member, Config::value_size}];
      }
      score = sum_lanes(score);
      const float past = denominator <= 0 ? 0 : decay, weight = score * score;
      const float total = past * denominator + weight;
      const float sum = past * numerator + weight * float(values[{0, column}]);
      out.matrix(batch)[{head * group + member, column}] = total == 0 ? 0 : sum / total;
    }
  }
};

// Replaces the far part of the first queries, which read the initial state.
template <class Config>
struct FirstQueries {
  using Walk = StateWalk<Config, Config::tokens, 0>;
  using Shared = typename Walk::Shared;
  static constexpr int threads = Walk::threads;

  static VIDRIAL_FN void run(Shared& shared, Global<const typename Config::dtype, 4> q,
                             Global<const float, 4> state, Global<bfloat16, 4> numerators,
                             Global<float, 3> denominators, Gates gates) {
    const auto [head, batch] = unravel(blockIdx.x, q.size(1));
    const int key_head = head / (q.size(1) / gates.heads());
    Walk walk{shared};
    walk.load_tokens(q.matrix(batch, head), 0, Config::tokens);
    walk.walk(state.matrix(batch, key_head), 1, 0, 1);
    walk.for_each_sum([&](int query, float sum) {
      if (query >= q.size(2)) return;
      sum *= gates.decay(batch, key_head, {0, query + 1});
      if (walk.column == Config::value_size) denominators.row(batch, head)[{0, query}] = sum;
      else numerators.matrix(batch, head)[{query, walk.column}] = sum;
    });
  }
};

// Adds the keys from `first` on to the final state.
template <class Config>
struct LastKeys {
  using T = typename Config::dtype;
  using Walk = StateWalk<Config, 0, Config::tokens>;
  using Shared = typename Walk::Shared;
  static constexpr int threads = Walk::threads;

  static VIDRIAL_FN void run(Shared& shared, Global<const T, 4> k, Global<const T, 4> v,
                             Global<float, 4> state, Gates gates, int first) {
    const auto [head, batch] = unravel(blockIdx.x, k.size(1));
    const int end = k.size(2);
    Walk walk{shared};
    unroll<Config::tokens>([&](int key) {
      walk.values[key] = walk.value_of(v.matrix(batch, head).from(first), key) *
                         gates.decay(batch, head, {min(first + key + 1, end), end});
    });
    walk.load_tokens(k.matrix(batch, head).from(first), 0, Config::tokens);
    walk.walk(state.matrix(batch, head), gates.decay(batch, head, {first, end}), blockIdx.y,
              gridDim.y);
  }
};

}  // namespace vidrial::retention
