// The Band policy: which columns of the scores a row may see, by position alone.
#pragma once

#include <vidrial/core/gemm.cuh>

namespace vidrial::attention {

// Row i sees the columns from i + lower to i + upper, on the sides that are bounded.
// Rows may be queries or keys, for a transposed band is a band too.
template <bool BoundedBelow, bool BoundedAbove>
struct Band {
  int cols, lower, upper;

  template <class Sequences, class Work>
  static VIDRIAL_FN Band of(const Sequences& sequences, const Work& work, int lower, int upper) {
    const int shift = sequences.band_shift(work);
    return {sequences.cols(work).size(), lower + shift, upper + shift};
  }

  // Neither falls as the row grows.
  VIDRIAL_FN int begin(int row) const { return BoundedBelow ? min(max(0, row + lower), cols) : 0; }
  VIDRIAL_FN int end(int row) const { return BoundedAbove ? min(cols, row + upper + 1) : cols; }

  // Only a tile on an edge of the band pays for this. Each row of the band has `fold` of scores.
  template <class T, class P>
  VIDRIAL_FN void hide_outside(Fragment<T, P>& scores, Place corner, unsigned fold = 1,
                               T hidden = -infinity) const {
    if (corner.col + P::cols > end(corner.row)) [[unlikely]] {
      fill_from_column(scores, hidden,
                       [&](int row) { return end(corner.row + row / fold) - corner.col; });
    }
    if (BoundedBelow && corner.col < begin(corner.row + P::rows - 1)) [[unlikely]] {
      fill_to_column(scores, hidden,
                     [&](int row) { return begin(corner.row + row / fold) - corner.col; });
    }
  }
};

}  // namespace vidrial::attention
