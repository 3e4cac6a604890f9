// The ALiBi policy: a score loses its head's slope times its distance from the diagonal.
#pragma once

#include <vidrial/attention/score_mod.cuh>

namespace vidrial::attention {

struct NoAlibi {
  static VIDRIAL_FN NoAlibi assemble() { return {}; }

  template <class Scores, class Tile>
  VIDRIAL_FN void apply(Scores&, const Tile&) const {}
};

struct Alibi {
  const Global<const float, 2>& slopes;  // (batch, head)
  float unscale;                         // undoes the scale that the scores have yet to meet

  static VIDRIAL_FN Alibi assemble(const Global<const float, 2>& slopes, float unscale) {
    return {slopes, unscale};
  }

  // As no score mod could, it converts only one distance a row to a float.
  template <class P, bool RowsAreKeys>
  VIDRIAL_FN void apply(Fragment<float, P>& scores, const ScoreTile<RowsAreKeys>& tile) const {
    PerRow<float, P> slope, distance;
    for_each_row<P>([&](Element e) {
      const Position at = tile.template position<P>(e);
      slope[e] = -unscale * slopes.row(at.batch)[{0, at.head}];
      distance[e] = (RowsAreKeys ? at.query - at.key : at.key - at.query) - tile.shift;
    });
    for_each_element<P>([&](Element e) {
      scores[e] = fmaf(slope[e], fabsf(distance[e] + P::offset(e.value).col), scores[e]);
    });
  }
};

}  // namespace vidrial::attention
