// Evaluates a traced score mod, and its derivative, at each element of a (batch, head, query, key).
#pragma once

#include <vidrial/core.cuh>

template <class Config>
struct Evaluate {
  static constexpr int threads = 32;
  using Tensor = vidrial::Global<float, 4>;

  static VIDRIAL_FN void run(Tensor scores, Tensor derivatives, typename Config::function f) {
    const auto [query, head, batch] = vidrial::unravel(blockIdx.x, scores.size(2), scores.size(1));
    for (int key = threadIdx.x; key < scores.size(3); key += threads) {
      float& score = scores.matrix(batch, head)[{query, key}];
      const auto found = f(score, batch, head, query, key);
      score = found.value, derivatives.matrix(batch, head)[{query, key}] = found.derivative;
    }
  }
};
