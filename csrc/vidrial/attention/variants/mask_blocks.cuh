// A mask's summary, as mask_summary.cuh or mask_mod_blocks.cuh writes it and other kernels read it.
#pragma once

#include <vidrial/attention/score_mod.cuh>

namespace vidrial::attention {

inline constexpr int mask_block = 64, word_bits = 32;
enum BlockKind { keeps = 1, alters = 2 };

// Both are (batch, head, block of rows, block of columns), and broadcast where they have size 1.
// The bits add a word for each thread of a warpgroup, with a bit for each score that it holds.
using BlockKinds = Global<const unsigned char, 4>;
using BlockBits = Global<const int, 5>;

// The most blocks that one of a row of such tiles can touch.
template <int Cols>
inline constexpr int blocks_under =
    ceil_div(Cols + mask_block - cute::gcd(Cols, mask_block), mask_block);

// Past the last block any will do: there the mask is broadcast, or nothing counts.
VIDRIAL_FN int block_of(unsigned position, int blocks) {
  return min(int(position / mask_block), blocks - 1);
}

// `corner.row` is a multiple of the block.
template <int Rows, int Cols>
VIDRIAL_FN int kind_of_tile(GlobalView<const unsigned char, 1> kinds, Place corner) {
  int kind = 0;
  unroll<blocks_under<Cols>>([&](int i) {
    const int col = block_of(corner.col + min(i * mask_block, Cols - 1), kinds.cols);
    unroll<Rows / mask_block>(
        [&](int j) { kind |= kinds[{block_of(corner.row + j * mask_block, kinds.rows), col}]; });
  });
  return kind;
}

// A traced mask_mod, which decides only in mixed blocks.
template <class Function>
struct MaskMod {
  const BlockKinds& kinds;
  Function function;

  static VIDRIAL_FN MaskMod assemble(const BlockKinds& kinds, Function function) {
    return {kinds, function};
  }

  VIDRIAL_FN bool operator()(Position at) const {
    return function(at.batch, at.head, at.query, at.key);
  }
};

}  // namespace vidrial::attention
