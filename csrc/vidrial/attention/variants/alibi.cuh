// The ALiBi policy: a score loses its head's slope times its distance from the diagonal.
#pragma once

#include <vidrial/core/fragment.cuh>
#include <vidrial/core/global.cuh>

namespace vidrial::attention {

// Where a row of scores belongs: its head, and the column of this tile at which its distance is 0.
struct Diagonal {
  int head, col;
};

struct NoAlibi {
  static VIDRIAL_FN NoAlibi assemble() { return {}; }

  template <class Scores, class F>
  VIDRIAL_FN void apply(Scores&, int /*batch*/, F&&) const {}
};

struct Alibi {
  const Global<const float, 2>& slopes;  // (batch, head)
  float unscale;                         // undoes the scale that the scores have yet to meet

  static VIDRIAL_FN Alibi assemble(const Global<const float, 2>& slopes, float unscale) {
    return {slopes, unscale};
  }

  template <class P, class F>
  VIDRIAL_FN void apply(Fragment<float, P>& scores, int batch, F&& diagonal_of_row) const {
    PerRow<float, P> slope, distance;
    for_each_row<P>([&](Element e) {
      const Diagonal diagonal = diagonal_of_row(place_of<P>(e).row);
      slope[e] = -unscale * slopes.row(batch)[{0, diagonal.head}];
      distance[e] = P::origin().col - diagonal.col;
    });
    for_each_element<P>([&](Element e) {
      scores[e] = fmaf(slope[e], fabsf(distance[e] + P::offset(e.value).col), scores[e]);
    });
  }
};

}  // namespace vidrial::attention
