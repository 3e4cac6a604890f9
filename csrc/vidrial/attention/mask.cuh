// The Mask policy. A block has Rows rows, and visits Cols columns a step. Only mixed steps read the
// mask. Each policy has a Loader for the producer, and is itself what a consumer holds.
#pragma once

#include <vidrial/attention/walk.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

template <int Rows, int Cols>
struct NoMask {
  using Walk = DenseWalk<Rows, Cols>;
  using Tensor = BlockBits;
  using Shared = NoRing;

  struct Loader {
    VIDRIAL_FN Loader(Shared&, const Tensor&) {}
    VIDRIAL_FN void push(const Work&, Step) {}
  };

  VIDRIAL_FN NoMask(Shared&, const Tensor&, float /*scale*/, int /*warpgroup*/) {}
  VIDRIAL_FN void prefetch(const Work&, Step) {}
  VIDRIAL_FN void apply(Accumulator<Cols>&, Step) {}
};

// A bool mask, as the bits of its summary. They go straight to registers.
template <int Rows, int Cols>
class BitMask : public NoMask<Rows, Cols> {
  static_assert(Cols % word_bits == 0, "a bool mask needs tiles of whole words");
  using P = MmaPartition<mma_rows, Cols>;

 public:
  using Walk = SparseWalk<Rows, Cols>;

  VIDRIAL_FN BitMask(typename BitMask::Shared& shared, const BlockBits& bits, float, int)
      : NoMask<Rows, Cols>(shared, bits, 0, 0), bits(bits) {}

  VIDRIAL_FN void prefetch(const Work& work, Step step) {
    if (!step.mixed()) return;
    // Past the last block any bits will do, for nothing there counts.
    const int block_row = min(unsigned(work.row) / mask_block, bits.size(2) - 1);
    const auto blocks = bits.matrix(work.batch, step.head, block_row);
    unroll<Cols / word_bits>([&](int i) {
      const unsigned word = unsigned(step.col()) / word_bits + i;
      const int block = min(word / words_a_row, blocks.rows - 1);
      for_each_row<P>([&](Element e) {
        words[i][e] = blocks[{block, int(place_of<P>(e).row * words_a_row + word % words_a_row)}];
      });
    });
  }

  VIDRIAL_FN void apply(Accumulator<Cols>& scores, Step step) {
    if (!step.mixed()) return;
    for_each_element<P>([&](Element e) {
      const int col = P::offset(e.value).col;
      const uint32_t word = words[col / word_bits][e] >> P::origin().col;
      scores[e] = word & 1u << col % word_bits ? scores[e] : -infinity;
    });
  }

 private:
  const BlockBits& bits;
  PerRow<uint32_t, P> words[Cols / word_bits];
};

// A float mask, (batch, head, query, key), which comes through a ring of its own. It scales the
// scores before it adds to them, so the softmax that follows has a scale of 1.
template <class T, int Rows, int Cols, int Stages, bool RowsAreKeys>
class Bias {
  using P = MmaPartition<mma_rows, Cols>;

 public:
  using Walk = SparseWalk<Rows, Cols>;
  using Tensor = Tma<const T, 4, RowsAreKeys ? Cols : Rows, RowsAreKeys ? Rows : Cols>;
  using Shared = Ring<typename Tensor::Tile, Stages>;

  struct Loader {
    RingWriter<typename Tensor::Tile, Stages, NoNote> tiles;
    const Tensor& bias;

    VIDRIAL_FN Loader(Shared& shared, const Tensor& bias) : tiles(shared), bias(bias) {}
    VIDRIAL_FN void push(const Work& work, Step step) {
      const int query = RowsAreKeys ? step.col() : work.row;
      const int key = RowsAreKeys ? work.row : step.col();
      if (step.mixed()) tiles.push(bias, {work.batch, step.head, query, key});
    }
  };

  VIDRIAL_FN Bias(Shared& shared, const Tensor&, float scale, int warpgroup)
      : tiles(shared), scale(scale), warpgroup(warpgroup) {}

  VIDRIAL_FN void prefetch(const Work&, Step) {}

  VIDRIAL_FN void apply(Accumulator<Cols>& scores, Step step) {
    if (!step.mixed()) {
      // Never fused with what follows: every pass must round a score alike, however it is tiled.
      return for_each_element<P>([&](Element e) { scores[e] = __fmul_rn(scores[e], scale); });
    }
    tiles.wait();
    MmaFragment<T, Cols> part;
    if constexpr (RowsAreKeys) {
      load(part, tiles.tile().transposed().template row_group<mma_rows>(warpgroup));
    } else {
      load(part, tiles.tile().template row_group<mma_rows>(warpgroup));
    }
    const auto bias = convert<float>(part);
    for_each_element<P>([&](Element e) { scores[e] = fmaf(scores[e], scale, bias[e]); });
    tiles.pop();
  }

 private:
  RingReader<Shared> tiles;
  const float scale;
  const int warpgroup;
};

}  // namespace vidrial::attention
