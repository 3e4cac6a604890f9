// The Cap policy. `apply` returns what `chain` needs to carry a gradient back through it.
#pragma once

#include <vidrial/core/fragment.cuh>

namespace vidrial::attention {

struct NoCap {
  float unused;

  template <class Scores>
  VIDRIAL_FN Absent apply(Scores&) const {
    return {};
  }
  template <class Scores>
  static VIDRIAL_FN void chain(Scores&, Absent) {}
};

// Leaves tanh(score * scale). The cap itself is part of the next scale that the scores meet.
struct Softcap {
  float scale;

  template <class P>
  VIDRIAL_FN Fragment<float, P> apply(Fragment<float, P>& scores) const {
    for_each_element<P>([&](Element e) { scores[e] = arch::approximate_tanh(scores[e] * scale); });
    return scores;
  }

  template <class P>
  static VIDRIAL_FN void chain(Fragment<float, P>& gradients, const Fragment<float, P>& capped) {
    for_each_element<P>([&](Element e) { gradients[e] *= fmaf(-capped[e], capped[e], 1); });
  }
};

}  // namespace vidrial::attention
