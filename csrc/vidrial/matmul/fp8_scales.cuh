// The scales of an FP8 operand, on their way from global memory to the sums.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::matmul {

inline constexpr int scale_block = 128;  // of K

// Batch x blocks of lines x blocks of K. A stride of 0 shares a scale.
using ScaleTensor = Global<const float, 3>;

// Those of a stage's Lines. A block has BlockLines lines, or, with 0, each line has one scale for
// all of K. A value here serves Run lines, which must lie in one block.
template <int Lines, int Depth, int BlockLines, int Run = 1>
struct StageScales {
  static constexpr bool by_block = BlockLines > 0;
  static constexpr int run = Run, runs = Lines / Run, blocks = by_block ? Depth / scale_block : 1;
  alignas(8) float values[blocks][runs];

  // One warp's way along K, through the scales of one of so many Parts of the lines. It finds its
  // addresses once, for a step leaves the producer little time.
  template <int Parts = 1>
  class Copier {
   public:
    // Lines past the tensor's edge repeat the last one.
    VIDRIAL_FN void start(const ScaleTensor& from, int batch, int line, int k) {
      const auto matrix = from.matrix(batch);
      unroll<rounds>([&](int round) {
        const unsigned own = line + (round * warp_threads + lane_index()) * Run;
        const int row = min(int(own / cute::max(BlockLines, 1)), matrix.rows - 1);
        next[round] = &matrix[{row, by_block ? int(unsigned(k) / scale_block) : 0}];
      });
    }

    // A block past the `live` K of this step gets zero, whatever lies in memory.
    VIDRIAL_FN void copy_step(StageScales& to, const ScaleTensor& from, int live, int part = 0) {
      unroll<blocks * rounds>([&](int i) {
        const int block = i / rounds, round = i % rounds, own = round * warp_threads + lane_index();
        if ((round + 1) * warp_threads <= count || own < count) {
          arch::copy_word(arch::shared_address(&to.values[block][part * count + own]), next[round],
                          block == 0 || block * scale_block < live);
        }
        next[round] += from.raw.stride[2];
      });
    }

   private:
    static constexpr int count = runs / Parts, rounds = ceil_div(count, warp_threads);
    const float* next[rounds];
  };
};

// What each of a thread's sums, of partition P, is multiplied by: with ByBlock the scales of one
// block of K, and else those that serve all of K.
template <class P, class OfRows, class OfCols, bool ByBlock>
class Factors {
 public:
  VIDRIAL_FN void load(const OfRows& of_rows, const OfCols& of_cols, int first_row, int block = 0) {
    for_each_row<P>([&](Element e) {
      if (has_rows) rows[e] = of_rows.values[block][first_row + place_of<P>(e).row];
    });
    const int first = OfCols::run == 1 ? P::origin().col : 0;
    for_each_element<P>([&](Element e) {
      if (has_cols && e.slot == 0) cols[index(e)] = of_cols.values[block][first + index(e)];
    });
  }

  VIDRIAL_FN float operator[](Element e) const {
    return (has_rows ? rows[e] : 1) * (has_cols ? cols[index(e)] : 1);
  }

 private:
  static constexpr bool has_rows = OfRows::by_block == ByBlock,
                        has_cols = OfCols::by_block == ByBlock;
  static VIDRIAL_FN int index(Element e) { return P::offset(e.value).col / OfCols::run; }

  PerRow<float, P> rows;
  float cols[OfCols::runs];  // only those of this thread's columns take registers
};

}  // namespace vidrial::matmul
