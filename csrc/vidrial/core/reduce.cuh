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

// Every lane of the warp gets the sum.
VIDRIAL_FN float sum_lanes(float x) {
  unroll<5>([&](int bit) { x += __shfl_xor_sync(~0u, x, 1 << bit); });
  return x;
}

// Folds this thread's elements into `partial`. A loop can do this many times, and call
// combine_threads once at its end.
template <class P, class Op>
VIDRIAL_FN void fold_rows(PerRow<float, P>& partial, const Fragment<float, P>& x, Op op) {
  for_each_element<P>([&](Element e) { partial[e] = op(partial[e], x[e]); });
}

namespace detail {

// The warps whose numbers differ only in WarpBits share their rows.
template <class P, int WarpBits, class Op>
VIDRIAL_FN void combine_warps(PerRow<float, P>& partial, Op op) {
  __shared__ PerRow<float, P> of_warp[32];
  const int warp = threadIdx.x / warp_threads;
  if (lane_index() == 0) of_warp[warp] = partial;
  __syncthreads();
  partial = PerRow<float, P>(Op::identity);
  unroll<WarpBits + 1>([&](int bits) {
    if (bits & ~WarpBits) return;
    for_each_row<P>(
        [&](Element e) { partial[e] = op(partial[e], of_warp[warp & ~WarpBits | bits][e]); });
  });
  __syncthreads();
}

}  // namespace detail

// Gives all the threads that share a row the result for the whole row.
// If a row spans several warps, every thread of the block must call it.
template <class P, class Op>
VIDRIAL_FN PerRow<float, P> combine_threads(PerRow<float, P> partial, Op op) {
  constexpr int lane_bits = P::row_sharing_bits % warp_threads;
  constexpr int warp_bits = P::row_sharing_bits / warp_threads;
  static_assert(P::rows << cute::popcount(P::row_sharing_bits) == P::threads * P::slots,
                "a reduction needs a power of two of threads in each row");
  static_assert(P::threads % warp_threads == 0 && (warp_bits == 0 || lane_bits == 31),
                "a reduction needs whole warps, and a row that spans warps needs all of each");
  for_each_row<P>([&](Element e) {
    unroll<5>([&](int bit) {
      if (lane_bits >> bit & 1) {
        partial[e] = op(partial[e], __shfl_xor_sync(~0u, partial[e], 1 << bit));
      }
    });
  });
  if constexpr (warp_bits != 0) detail::combine_warps<P, warp_bits>(partial, op);
  return partial;
}

template <class P, class Op>
VIDRIAL_FN PerRow<float, P> reduce_rows(const Fragment<float, P>& x, Op op) {
  static_assert(
      requires { Op::identity; },
      "a reduction takes Sum{}, Max{} or a struct like them, with an identity");
  PerRow<float, P> partial(Op::identity);
  fold_rows(partial, x, op);
  return combine_threads<P>(partial, op);
}

// The log-sum-exp of rows that arrive a tile at a time. Each thread keeps a running maximum of its
// own, so threads exchange values only in `finish`.
template <class P>
class OnlineLogSumExp {
 public:
  VIDRIAL_FN void add(const Fragment<float, P>& x) {
    PerRow<float, P> top = running_max;
    fold_rows(top, x, Max{});
    move_to(top);
    for_each_element<P>([&](Element e) { sum[e] += exp_from(top[e], x[e]); });
  }

  // As combine_threads.
  VIDRIAL_FN PerRow<float, P> finish() {
    move_to(combine_threads<P>(running_max, Max{}));
    auto total = combine_threads<P>(sum, Sum{});
    for_each_row<P>([&](Element row) { total[row] = running_max[row] + logf(total[row]); });
    return total;
  }

 private:
  static VIDRIAL_FN float exp(float x) { return fast_exp2(x * 1.44269504089f); }

  // An infinite maximum is not subtracted, for that would give NaN.
  static VIDRIAL_FN float exp_from(float top, float x) {
    return exp(x - (fabsf(top) == infinity ? 0 : top));
  }

  VIDRIAL_FN void move_to(const PerRow<float, P>& top) {
    for_each_row<P>([&](Element row) {
      sum[row] *= running_max[row] == top[row] ? 1 : exp(running_max[row] - top[row]);
    });
    running_max = top;
  }

  PerRow<float, P> running_max{-infinity}, sum{0};
};

}  // namespace vidrial
