// The one hook through which scores are changed, in the forward, the backward and decode.
//
// A score mod is a type with `Dual operator()(float score, Position) const`, which gives the new
// score and its derivative by the old one. docs/flex_attention.md has an example.
#pragma once

#include <vidrial/core/fragment.cuh>
#include <vidrial/core/global.cuh>
#include <vidrial/pointwise/dual.cuh>

namespace vidrial::attention {

// Of a score. In a tile's padding, the query or the key is past the last, and the result is unused.
struct Position {
  int batch, head, query, key;
  Element element;  // for a mod that holds a fragment of its own
};

// Where a tile of scores lies. In decode, each query has `fold` rows, for as many heads.
template <bool RowsAreKeys>
struct ScoreTile {
  int batch, head;
  Place corner;
  int shift;  // from a row to the column of its diagonal
  unsigned fold = 1;
  uint32_t thread = threadIdx.x;

  // Or the compiler keeps what a mod derives from each of a thread's columns, and spills.
  VIDRIAL_FN void find_positions_anew() { arch::pin(thread); }

  template <class P>
  VIDRIAL_FN Position position(Element e) const {
    const Place origin = P::origin(thread % P::threads), offset = P::offset(e.value);
    const auto [member, within] = unravel(origin.row + offset.row, fold);
    // The corner is aligned anyway. Knowing it, the compiler divides a whole tile's indices at
    // once.
    const int row = (corner.row & -P::rows) + within;
    const int col = (corner.col & -(P::cols & -P::cols)) + origin.col + offset.col;
    return {batch, head + member, RowsAreKeys ? col : row, RowsAreKeys ? row : col, e};
  }
};

// Returns all that the mod has given. The compiler keeps only what a backward goes on to use.
template <class P, class Tile, class Mod>
VIDRIAL_FN auto modify(Fragment<float, P>& scores, const Tile& tile, const Mod& mod) {
  Fragment<decltype(mod(0.f, Position{})), P> results;
  for_each_element<P>([&](Element e) {
    results[e] = mod(scores[e], tile.template position<P>(e));
    scores[e] = results[e].value;
  });
  return results;
}

}  // namespace vidrial::attention
