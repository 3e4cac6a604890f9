// A score mod in C++: a key's score fades as its distance from the query passes the head's width.
#pragma once

#include <vidrial/attention/score_mod.cuh>

struct SoftWindow {
  const vidrial::Global<const float, 1>& widths;

  static VIDRIAL_FN SoftWindow assemble(const vidrial::Global<const float, 1>& widths) {
    return {widths};
  }

  VIDRIAL_FN vidrial::Dual operator()(float score, vidrial::attention::Position at) const {
    const float distance = __fdividef(at.query - at.key, widths.row()[{0, at.head}]);
    return {.value = fmaf(-distance, distance, score), .derivative = 1};
  }
};
