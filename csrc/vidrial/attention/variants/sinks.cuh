// The Sinks policy: one more logit for each head, which joins a finished row's denominator.
#pragma once

#include <vidrial/attention/softmax.cuh>
#include <vidrial/core/global.cuh>

namespace vidrial::attention {

using SinkLogits = Global<const float, 1>;

struct NoSinks {
  const SinkLogits& unused;

  template <class P, class F>
  VIDRIAL_FN void join(typename OnlineSoftmax<P>::Totals&, float /*scale*/, F&&) const {}
};

struct Sinks {
  const SinkLogits& logits;

  template <class P, class F>
  VIDRIAL_FN void join(typename OnlineSoftmax<P>::Totals& totals, float scale,
                       F&& head_of_row) const {
    for_each_row<P>([&](Element row) {
      const float sink = logits.row()[{0, head_of_row(place_of<P>(row).row)}];
      if (sink == -infinity) return;
      const float own = fmaf(-totals.shift[row], scale * ln2, sink) * (1 / ln2);
      const float offset = add_in_log2(totals.offset[row], own);
      totals.reciprocal[row] *= fast_exp2(totals.offset[row] - offset);
      totals.offset[row] = offset;
      const float lse = totals.log_sum_exp[row];
      totals.log_sum_exp[row] = fmaxf(lse, sink) + __logf(1 + __expf(-fabsf(lse - sink)));
    });
  }

 private:
  static VIDRIAL_FN float add_in_log2(float a, float b) {
    return a == -infinity && b == -infinity ? 0
                                            : fmaxf(a, b) + __log2f(1 + fast_exp2(-fabsf(a - b)));
  }
};

}  // namespace vidrial::attention
