// The Mask policy. A block has Rows rows, and visits Cols columns a step. Only mixed steps read the
// mask. Each policy has a Loader for the producer, and is itself what a consumer holds.
#pragma once

#include <vidrial/attention/tile_iterator.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

template <int Rows, int Cols>
struct NoMask {
  using TileIterator = DenseTileIterator<Rows, Cols>;
  using Tensor = const BlockBits&;
  using Shared = NoPipeline;

  struct Loader {
    VIDRIAL_FN Loader(Shared&, const auto& /*tensor*/) {}
    VIDRIAL_FN void push(const Work&, Step) {}
  };

  VIDRIAL_FN NoMask(Shared&, const auto& /*tensor*/, float /*scale*/, int /*warpgroup*/) {}
  VIDRIAL_FN void prefetch(const Work&, Step) {}
  VIDRIAL_FN void apply(Accumulator<Cols>&, Step, const auto& /*tile*/) {}
};

// A bool mask, as the bits of its summary. They go straight to registers.
template <int Rows, int Cols>
class BitMask : public NoMask<Rows, Cols> {
  using P = MmaPartition<mma_rows, Cols>;

 public:
  using TileIterator = SparseTileIterator<Rows, Cols>;

  VIDRIAL_FN BitMask(NoPipeline& shared, const BlockBits& bits, float, int)
      : NoMask<Rows, Cols>(shared, bits, 0, 0), bits(bits) {}

  VIDRIAL_FN void prefetch(const Work& work, Step step) {
    if (!step.mixed()) return;
    const auto blocks = bits.matrix(work.batch, step.head, block_of(work.row, bits.size(2)));
    unroll<blocks_under<Cols>>([&](int i) {
      words[i] = blocks[{block_of(step.col() + i * mask_block, blocks.rows), int(P::thread())}];
    });
  }

  VIDRIAL_FN void apply(Accumulator<Cols>& scores, Step step, const auto& /*tile*/) {
    if (!step.mixed()) return;
    // A tile may start inside a block, whose earlier columns have the low bits.
    const int skipped = Cols % mask_block ? step.col() % mask_block * word_bits / mask_block : 0;
    for_each_element<P>([&](Element e) {
      const int i = e.value / word_bits, next = min(i + 1, blocks_under<Cols> - 1);
      const uint32_t word = __funnelshift_r(words[i], words[next], skipped);
      scores[e] = word & 1u << e.value % word_bits ? scores[e] : -infinity;
    });
  }

 private:
  const BlockBits& bits;
  uint32_t words[blocks_under<Cols>];
};

// A traced mask_mod. A tile may span blocks of several kinds, which a BlockMask has set apart.
template <int Rows, int Cols, class Function>
class ComputedMask : public NoMask<Rows, Cols> {
  using P = MmaPartition<mma_rows, Cols>;
  static constexpr int group = cute::gcd(Cols, mask_block);  // of columns that share a block
  static constexpr int group_values = P::values * group / Cols;

 public:
  using TileIterator = SparseTileIterator<Rows, Cols>;
  using Tensor = MaskMod<Function>;

  VIDRIAL_FN ComputedMask(NoPipeline& shared, const Tensor& mod, float, int)
      : NoMask<Rows, Cols>(shared, mod, 0, 0), mod(mod) {}

  VIDRIAL_FN void prefetch(const Work& work, Step step) {
    if (!step.mixed()) return;
    const auto blocks = mod.kinds.matrix(work.batch, step.head);
    unroll<Cols / group>([&](int i) {
      kinds[i] =
          blocks[{block_of(work.row, blocks.rows), block_of(step.col() + i * group, blocks.cols)}];
    });
  }

  VIDRIAL_FN void apply(Accumulator<Cols>& scores, Step step, const auto& tile) {
    if (!step.mixed()) return;
    unroll<Cols / group>([&](int i) {
      if (kinds[i] == keeps) return;
      unroll<group_values>([&](int j) {
        const Element e{i * group_values + j, P::slot_of(j)};
        scores[e] = kinds[i] != alters & mod(tile.template position<P>(e)) ? scores[e] : -infinity;
      });
    });
  }

 private:
  const Tensor& mod;
  int kinds[Cols / group];
};

// A float mask, (batch, head, query, key), which comes through a pipeline of its own. It scales the
// scores before it adds to them, so the softmax that follows has a scale of 1.
template <class T, int Rows, int Cols, int Stages, bool RowsAreKeys, int LoadingWarps>
class Bias {
  using P = MmaPartition<mma_rows, Cols>;

 public:
  using TileIterator = SparseTileIterator<Rows, Cols>;
  using Map = Tma<const T, 4, RowsAreKeys ? Cols : Rows, RowsAreKeys ? Rows : Cols, LoadingWarps>;
  using Tensor = const Map&;
  using Shared = PipelineFor<LoadingWarps, typename Map::Tile, Stages>;

  struct Loader {
    PipelineProducer<Shared> tiles;
    const Map& bias;

    VIDRIAL_FN Loader(Shared& shared, const Map& bias) : tiles(shared), bias(bias) {}
    VIDRIAL_FN void push(const Work& work, Step step) {
      const int query = RowsAreKeys ? step.col() : work.row;
      const int key = RowsAreKeys ? work.row : step.col();
      if (step.mixed()) tiles.push(bias, {work.batch, step.head, query, key});
    }
  };

  VIDRIAL_FN Bias(Shared& shared, const Map&, float scale, int warpgroup)
      : tiles(shared), scale(scale), warpgroup(warpgroup) {}

  VIDRIAL_FN void prefetch(const Work&, Step) {}

  VIDRIAL_FN void apply(Accumulator<Cols>& scores, Step step, const auto& tile) {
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
    modify(scores, tile,
           [&](float score, Position at) { return Dual{fmaf(score, scale, bias[at.element]), 1}; });
    tiles.pop();
  }

 private:
  PipelineConsumer<Shared> tiles;
  const float scale;
  const int warpgroup;
};

}  // namespace vidrial::attention
