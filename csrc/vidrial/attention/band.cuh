// The Band policy: which keys a query may see, by position alone.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial::attention {

// Query `row` sees the keys before key_end(row), which never falls as the row grows.
struct FullBand {
  int keys;

  VIDRIAL_FN FullBand(int keys, int /*diagonal*/) : keys(keys) {}
  VIDRIAL_FN int key_end(int /*row*/) const { return keys; }
};

// Query 0 stands at key `diagonal`.
struct CausalBand {
  int keys, diagonal;

  VIDRIAL_FN CausalBand(int keys, int diagonal) : keys(keys), diagonal(diagonal) {}
  VIDRIAL_FN int key_end(int row) const { return min(keys, row + diagonal + 1); }
};

}  // namespace vidrial::attention
