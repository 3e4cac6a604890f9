// The two ends of a sequence. A user's state cannot lag, so the tokens next to it need more than
// bfloat16 features.
#pragma once

#include <vidrial/retention/gates.cuh>
#include <vidrial/retention/state_pass.cuh>

namespace vidrial::retention {

// Replaces the inter-chunk part of the first queries, which read the initial state.
template <class Config>
struct FirstQueries {
  using Pass = StatePass<Config, Config::tokens, 0>;
  using Shared = typename Pass::Shared;
  static constexpr int threads = Pass::threads;

  static VIDRIAL_FN void run(Shared& shared, Global<const typename Config::dtype, 4> q,
                             Global<const float, 4> state, Global<bfloat16, 4> numerators,
                             Global<float, 3> denominators, Global<const float, 4> centers,
                             Gates gates) {
    const auto [head, batch] = unravel(blockIdx.x, q.size(1));
    const int key_head = head / (q.size(1) / gates.heads());
    Pass walk{shared};
    walk.load_tokens(q.matrix(batch, head), 0, Config::tokens);
    walk.walk(state.matrix(batch, key_head), 1, 0, 1);
    walk.for_each_sum([&](int query, int column, float sum) {
      if (query >= q.size(2)) return;
      if (column < Config::value_size) {
        sum -=
            centers.matrix(batch, key_head)[{0, column}] * walk.sum_of(query, Config::value_size);
      }
      sum *= gates.decay(batch, key_head, {0, query + 1});
      if (column == Config::value_size) denominators.row(batch, head)[{0, query}] = sum;
      else numerators.matrix(batch, head)[{query, column}] = sum;
    });
  }
};

// Adds the keys from `first` on to the final state.
template <class Config>
struct LastKeys {
  using T = typename Config::dtype;
  using Pass = StatePass<Config, 0, Config::tokens>;
  using Shared = typename Pass::Shared;
  static constexpr int threads = Pass::threads;

  static VIDRIAL_FN void run(Shared& shared, Global<const T, 4> k, Global<const T, 4> v,
                             Global<float, 4> state, Global<const int, 3> starts, Gates gates,
                             int first) {
    const auto [head, batch] = unravel(blockIdx.x, k.size(1));
    const int end = k.size(2), start = starts.row(batch, head)[{0, starts.size(2) - 1}];
    const float decay = start >= first ? 0 : gates.decay(batch, head, {first, end});
    first = max(first, start);
    Pass walk{shared};
    walk.load_values(v.matrix(batch, head).from(first),
                     [&](int key) { return gates.decay(batch, head, {first + key + 1, end}); });
    walk.load_tokens(k.matrix(batch, head).from(first), 0, Config::tokens);
    walk.walk(state.matrix(batch, head), decay, blockIdx.y, gridDim.y);
  }
};

}  // namespace vidrial::retention
