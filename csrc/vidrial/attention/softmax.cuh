// Softmax over rows whose scores arrive one tile at a time.
#pragma once

#include <vidrial/core/reduce.cuh>

namespace vidrial::attention {

inline constexpr float ln2 = 0.69314718056f;

// The sum of each row's weights, and what they are measured from.
template <int Slots>
struct RowSums {
  RowValues<float, Slots> running_max, total;
};

// Of sums that are measured from `running_max`, once they join others that are measured from `top`.
VIDRIAL_FN float weight_of(float running_max, float top, float scale) {
  return running_max == -infinity ? 0 : fast_exp2((running_max - top) * scale);
}

// Weights are 2^((score - running_max) * scale). As in FlashAttention-4, a row's running maximum
// lags: it moves only when a weight would pass 2^8. Most tiles therefore need no exchange between
// threads and no rescaling of the output. A row's result does not depend on the other rows.
template <class P>
class OnlineSoftmax {
  using Scores = Fragment<float, P>;
  using Rows = PerRow<float, P>;

 public:
  // `scale` is positive, and includes log2(e).
  VIDRIAL_FN explicit OnlineSoftmax(float scale) : scale(scale) {}

  VIDRIAL_FN float exponent_scale() const { return scale; }

  // Turns the first tile of scores into weights, forgetting earlier rows.
  VIDRIAL_FN void start(Scores& scores) {
    running_max = Rows(-infinity), sum = Rows(0);
    update_running_max(scores);
    exponentiate(scores);
  }

  // As `start`, but the first tile then goes to `extend` like any other.
  VIDRIAL_FN void clear() {
    running_max = Rows(-infinity), sum = Rows(0), limit_bits = PerRow<int, P>(always);
    if constexpr (!keeps_limits) offset = Rows(0), any_always = true;
  }

  // Turns a further tile into weights. Call `rescale` before adding them to the output.
  VIDRIAL_FN void extend(Scores& scores) {
    moved = false;
    if (any_lane(may_pass_limit(scores))) update_running_max(scores);
    exponentiate(scores);
  }

  template <class Output>
  VIDRIAL_FN void rescale(Output& output) const {
    if (moved) scale_rows(output, correction);
  }

  // A normalised weight is 2^((score - shift) * scale - offset). The shift is zero unless the
  // scores are too large for one float to hold their log-sum-exp exactly enough.
  struct Totals {
    Rows reciprocal, log_sum_exp, shift, offset;
  };

  VIDRIAL_FN RowSums<P::slots> sums() const {
    return {running_max, combine_threads<P>(sum, Sum{})};
  }

  // A row with no key has a reciprocal of 0 and a log-sum-exp and offset of -inf.
  VIDRIAL_FN Totals totals(const RowSums<P::slots>& sums) const {
    const auto& [running_max, total] = sums;
    Totals result;
    for_each_row<P>([&](Element row) {
      result.reciprocal[row] = total[row] == 0 ? 0 : __fdividef(1, total[row]);
      result.log_sum_exp[row] = fmaf(running_max[row], scale * ln2, __logf(total[row]));
      result.shift[row] = shift_of(running_max[row]);
      result.offset[row] = offset_of(running_max[row]) + __log2f(total[row]);
    });
    return result;
  }

  // The parts of `extend`, for a loop that serves several softmaxes with one branch.

  // Compares bit patterns, for Hopper has a three-way maximum only on integers. They order like
  // the floats against a limit that is not negative; other rows have the limit `always`.
  VIDRIAL_FN bool may_pass_limit(const Scores& scores) const {
    PerRow<int, P> top(always);
    for_each_element<P>([&](Element e) { top[e] = max(top[e], __float_as_int(scores[e])); });
    bool passes = !keeps_limits && any_always;
    for_each_row<P>([&](Element row) {
      const float exponent = fmaf(__int_as_float(top[row]), scale, -offset[row]);
      passes |= keeps_limits ? top[row] >= limit_bits[row] : !(exponent < headroom - margin);
    });
    return passes;
  }

  VIDRIAL_FN void update_running_max(Scores& scores) {
    const Rows top = reduce_rows(scores, Max{});
    const float slack = fminf(__fdividef(headroom, scale), 1e38f);
    Rows shift;
    bool any_moves = false, any_shift = false;
    any_always = false;
    for_each_row<P>([&](Element row) {
      const bool moves = top[row] > __fadd_rd(running_max[row], slack);
      correction[row] = moves ? fast_exp2((running_max[row] - top[row]) * scale) : 1;
      running_max[row] = moves ? top[row] : running_max[row];
      sum[row] *= correction[row];

      const float limit = __fadd_rd(running_max[row], slack);
      offset[row] = offset_of(running_max[row]), shift[row] = shift_of(running_max[row]);
      const bool has_limit = fuses(running_max[row]) && limit > 0;
      limit_bits[row] = has_limit ? __float_as_int(limit) : always;
      any_moves |= moves, any_shift |= shift[row] != 0, any_always |= !has_limit;
    });
    moved = any_lane(any_moves);
    if (any_lane(any_shift)) for_each_element<P>([&](Element e) { scores[e] -= shift[e]; });
  }

  VIDRIAL_FN void exponentiate(Scores& scores) {
    for_each_element<P>(
        [&](Element e) { scores[e] = fast_exp2(fmaf(scores[e], scale, -offset[e])); });
    fold_rows(sum, scores, Sum{});
    // Or the compiler puts this work off until the next product has to wait for it.
    if constexpr (Arch::has_wgmma) pin(scores);
  }

  // The same, 16 columns after another. Adding 0 * sum makes each slice wait for the one before,
  // for the compiler would otherwise start them all at once, and run out of registers.
  VIDRIAL_FN void exponentiate_in_slices(Scores& scores) {
    for_each_element<P>([&](Element e) {
      if (e.value > 0 && e.value % 8 == 0)
        for_each_row<P>([&](Element row) { offset[row] = fmaf(0, sum[row], offset[row]); });
      scores[e] = fast_exp2(fmaf(scores[e], scale, -offset[e]));
      sum[e] += scores[e];
    });
  }

 private:
  static constexpr float headroom = 8;
  // With mma.sync there are no registers for the limits, so the test is on the exponent. Its margin
  // covers the rounding of the offset and of the limit.
  static constexpr bool keeps_limits = Arch::has_wgmma;
  static constexpr float margin = 0.01f;
  // Beyond this, rounding running_max * scale would show in the weights, and in the end overflow
  // them.
  static constexpr float largest_fused_offset = 1024;
  static constexpr int always = cuda::std::numeric_limits<int>::min();

  VIDRIAL_FN bool fuses(float running_max) const {
    return fabsf(running_max * scale) <= largest_fused_offset;
  }
  VIDRIAL_FN float offset_of(float running_max) const {
    return fuses(running_max) ? running_max * scale : 0;
  }
  VIDRIAL_FN float shift_of(float running_max) const {
    return fuses(running_max) || running_max == -infinity ? 0 : running_max;
  }

  float scale;
  Rows running_max, offset, correction;
  Rows sum;  // of this thread's weights only
  PerRow<int, P> limit_bits;
  bool any_always, moved;
};

}  // namespace vidrial::attention
