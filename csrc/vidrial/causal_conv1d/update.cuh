// The decode step: a few tokens against a state of earlier ones, which is updated in place.
#pragma once

#include <vidrial/causal_conv1d/filter.cuh>

namespace vidrial::causal_conv1d {

// A thread has one channel of one sequence. With `cached`, the state is a circular buffer.
// Otherwise it moves to the left, and the newest token is its last.
template <class Config>
struct Update {
  using T = typename Config::dtype;
  using S = typename Config::state_dtype;
  using F = Filter<Config>;
  static constexpr int threads = 128;
  static constexpr bool starts_early = true;

  static VIDRIAL_FN void run(Global<const T, 3> x, Global<S, 3> states, typename F::Weight weight,
                             typename F::Bias bias, Integers<1> cached, Integers<1> slots,
                             Global<T, 3> out) {
    const auto [channel, batch] = unravel(blockIdx.x * threads + threadIdx.x, x.size(1));
    const int tokens = x.size(2), size = states.size(2);
    arch::wait_for_earlier_kernels();
    if (batch >= x.size(0)) return;
    const auto from = x.row(batch, channel);
    const auto to = out.row(batch, channel);
    const F filter = F::of(channel, weight, bias);
    const int64_t slot = slots.at(batch, batch);
    if (slot < 0 || slot >= states.size(0)) {
      for (int t = 0; t < tokens; ++t) to[{0, t}] = T(slot < 0 ? 0 : not_a_number);
      return;
    }

    const auto state = states.row(slot, channel);
    const bool circular = cached.raw.data && size > 0;
    int next = circular ? cached.at(0, batch) % size : 0;  // the place after the newest token's
    next += next < 0 ? size : 0;
    float back[F::width];
    unroll<F::width - 1>(
        [&](int k) { back[k] = state[{0, next - 1 - k + (next > k ? 0 : size)}]; });
    const float first = from[{0, 0}];  // ahead of any store, so that all these loads overlap
    if (!circular) {
      for (int i = tokens; i < size - (F::width - 1); ++i) state[{0, i - tokens}] = state[{0, i}];
      next = size - tokens;
      unroll<F::width - 1>([&](int k) {
        if (next > k) state[{0, next - 1 - k}] = S(back[k]);
      });
    }
    for (int t = 0; t < tokens; ++t) {
      unroll<F::width - 1>([&](int i) { back[F::width - 1 - i] = back[F::width - 2 - i]; });
      back[0] = t == 0 ? first : float(from[{0, t}]);
      to[{0, t}] = T(F::activate(filter.sum([&](int k) { return back[k]; })));
      if (next >= 0) state[{0, next}] = S(back[0]);
      if (++next == size) next = 0;
    }
  }
};

}  // namespace vidrial::causal_conv1d
