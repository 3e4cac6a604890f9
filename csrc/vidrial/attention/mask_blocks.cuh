// A mask's summary, as mask_summary.cuh writes it and the other kernels read it.
#pragma once

#include <vidrial/core/global.cuh>

namespace vidrial::attention {

inline constexpr int mask_block = 64, word_bits = 32, words_a_row = mask_block / word_bits;
enum BlockKind { keeps = 1, alters = 2 };

// Both are (batch, head, block of rows, block of columns), and broadcast where they have size 1.
// The bits add a last dimension, which holds the block's rows one after another.
using BlockKinds = Global<const unsigned char, 4>;
using BlockBits = Global<const int, 5>;

// `corner.row` is a multiple of the block.
template <int Rows, int Cols>
VIDRIAL_FN int kind_of_tile(GlobalView<const unsigned char, 1> kinds, Place corner) {
  constexpr int most_blocks = ceil_div(Cols, mask_block) + (Cols % mask_block != 0);
  const int last = min(unsigned(corner.col + Cols - 1) / mask_block, kinds.cols - 1);
  int kind = 0;
  unroll<most_blocks>([&](int i) {
    const int col = min(unsigned(corner.col) / mask_block + i, last);
    unroll<Rows / mask_block>([&](int j) {
      kind |= kinds[{int(min(unsigned(corner.row) / mask_block + j, kinds.rows - 1)), col}];
    });
  });
  return kind;
}

}  // namespace vidrial::attention
