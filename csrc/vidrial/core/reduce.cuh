// Reductions along the rows of a fragment.
#pragma once

#include <vidrial/core/fragment.cuh>

namespace vidrial {

struct Sum {
  static constexpr float identity = 0;
  VIDRIAL_FN float operator()(float a, float b) const { return a + b; }
};

struct Max {
  static constexpr float identity = -infinity;
  VIDRIAL_FN float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Folds this thread's elements into `partial`. A loop can do this many times, and call
// combine_threads once at its end.
template <class P, class Op>
VIDRIAL_FN void fold_rows(PerRow<float, P>& partial, const Fragment<float, P>& x, Op op) {
  for_each_element<P>([&](Element e) { partial[e] = op(partial[e], x[e]); });
}

// Gives all the threads that share a row the result for the whole row.
template <class P, class Op>
VIDRIAL_FN PerRow<float, P> combine_threads(PerRow<float, P> partial, Op op) {
  static_assert(P::row_sharing_bits < warp_threads, "a row must lie within one warp");
  for_each_row<P>([&](Element e) {
    unroll<5>([&](int bit) {
      if (P::row_sharing_bits >> bit & 1) {
        partial[e] = op(partial[e], __shfl_xor_sync(~0u, partial[e], 1 << bit));
      }
    });
  });
  return partial;
}

template <class P, class Op>
VIDRIAL_FN PerRow<float, P> reduce_rows(const Fragment<float, P>& x, Op op) {
  PerRow<float, P> partial(Op::identity);
  fold_rows(partial, x, op);
  return combine_threads<P>(partial, op);
}

}  // namespace vidrial
