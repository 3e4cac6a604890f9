// The policies that a config selects, which the forward and the backward share. An absent feature
// is a type that does nothing.
#pragma once

#include <vidrial/attention/roles.cuh>
#include <vidrial/attention/tile_scheduler.cuh>
#include <vidrial/attention/variants/band.cuh>
#include <vidrial/attention/variants/documents.cuh>
#include <vidrial/attention/variants/dropout.cuh>
#include <vidrial/attention/variants/mask.cuh>
#include <vidrial/attention/variants/score_mods.cuh>

namespace vidrial::attention {

// A block has Rows rows, and visits Cols columns a step. Ordered jobs may wait for earlier ones.
template <class Config, int Rows, int Cols, bool RowsAreKeys, int LoadingWarps,
          bool Ordered = false>
struct Variants {
  using MaskType = typename Config::mask_type;
  using Sequences = conditional_t<Config::ragged, RaggedSequences, DenseSequences>;
  using Assignment = typename Sequences::Assignment;
  // Whether tiles differ in cost. Most masks are causal or hide padding, so theirs do.
  static constexpr bool uneven = Config::causal || Config::masked || Config::documents;
  using Scheduler = conditional_t<Config::ragged || ((uneven || Ordered) && !Config::mma_m),
                                  DynamicTileScheduler<Sequences, Rows, uneven, RowsAreKeys>,
                                  conditional_t<Ordered, OrderedTileScheduler<Rows>,
                                                StaticTileScheduler<Rows, uneven, RowsAreKeys>>>;
  // Whether a job visits each tile for all its query heads before the next tile. Head by head, a
  // short ordered job would catch up with the longer one before it. A mask may differ by head.
  static constexpr bool heads_innermost = Ordered && !Config::masked;
  using Limits = conditional_t<RowsAreKeys, Band<Config::causal, Config::windowed>,
                               Band<Config::windowed, Config::causal>>;
  using Packing = conditional_t<Config::documents, Documents<RowsAreKeys>, NoDocuments>;
  // The narrowest tile is for when shared memory is short.
  static constexpr int bias_stages = Cols == 16 && !Config::mma_m ? 1 : 2;
  static constexpr bool has_mask_mod = !cuda::std::is_void_v<typename Config::mask_mod>;
  using BoolMask = conditional_t<!has_mask_mod, BitMask<Rows, Cols>,
                                 ComputedMask<Rows, Cols, typename Config::mask_mod>>;
  using Mask = conditional_t<
      !Config::masked, NoMask<Rows, Cols>,
      conditional_t<is_same_v<MaskType, bool>, BoolMask,
                    Bias<MaskType, Rows, Cols, bias_stages, RowsAreKeys, LoadingWarps>>>;
  using Drop = conditional_t<Config::dropout, Dropout<Cols, RowsAreKeys>, NoDropout<Cols>>;

  const BlockKinds& kinds;
  typename Mask::Tensor mask;
  const Seeds& seeds;
  int lower, upper;  // of the band
  int shift;         // from a row to the column of its diagonal, unless the sequences are ragged
  // A score is multiplied by the scale of its mod, then by bias_scale under a bias, and last by
  // exponent_scale, which includes log2(e). All are positive.
  ScoreMods<Config> mods;
  float bias_scale, exponent_scale;
  int dropout_threshold;
  float dropout_rescale;
  Packing documents;
  Sequences sequences;

  static VIDRIAL_FN Variants assemble(const BlockKinds& kinds, typename Mask::Tensor mask,
                                      const Seeds& seeds, int lower, int upper, int shift,
                                      ScoreMods<Config> mods, float bias_scale,
                                      float exponent_scale, int threshold, float rescale,
                                      Packing documents, Sequences sequences) {
    return {kinds,      mask,           seeds,     lower,   upper,     shift,    mods,
            bias_scale, exponent_scale, threshold, rescale, documents, sequences};
  }

  template <class W>
  VIDRIAL_FN Limits band(const W& work) const {
    return Limits::of(sequences, work, lower, upper);
  }

  VIDRIAL_FN int shift_of(const Limits& band) const { return shift + band.upper - upper; }

  // Neither end falls as the block's row grows.
  VIDRIAL_FN Range cols_seen(const Assignment& block) const {
    const int last_row = min(block.row + Rows, sequences.rows(block).size()) - 1;
    return documents.narrow({band(block).begin(block.row), band(block).end(last_row)}, block.batch,
                            {block.row, last_row + 1}, shift_of(band(block)));
  }

  VIDRIAL_FN auto tile_iterator(const Assignment& block) const {
    const Range cols = cols_seen(block);
    return typename Mask::TileIterator(kinds, block, cols.begin, cols.end);
  }

  // The row of the nearest block that has work in the tile at `col`, or -1. The search starts
  // `skip` blocks on, and goes in `direction`. Under a mask, each lane looks at one block.
  VIDRIAL_FN int nearest_visitor(Assignment block, int col, int skip, int direction) const {
    using Iterator = typename Mask::TileIterator;
    const int stride = Config::masked ? direction * Rows : 0;
    for (block.row += skip * Rows + lane_index() * stride;; block.row += warp_threads * stride) {
      const bool spans = unsigned(block.row) < sequences.rows(block).size() &&
                         Iterator::spans(cols_seen(block), col);
      if constexpr (Config::masked) {
        if (const uint32_t found = lanes_where(spans && Iterator::kind(kinds, block, col) & keeps))
          return __shfl_sync(~0u, block.row, __ffs(found) - 1);
        if (any_lane(!spans)) return -1;
      } else {
        return spans ? block.row : -1;
      }
    }
  }

  // What a consumer warpgroup holds.
  struct Scoring {
    const Variants& variants;
    Limits band;
    conditional_t<Config::documents, Range, Absent> within_document;
    Mask mask;
    Drop dropout;

    VIDRIAL_FN Scoring(const Variants& variants, typename Mask::Shared& shared, int warpgroup)
        : variants(variants),
          mask(shared, variants.mask, variants.bias_scale, warpgroup),
          dropout(variants.seeds, variants.dropout_threshold, variants.dropout_rescale) {}

    VIDRIAL_FN void begin(const Assignment& work) {
      band = variants.band(work);
      within_document = variants.documents.seen_by_all(work, variants.shift_of(band));
      dropout.begin(work);
    }

    VIDRIAL_FN ScoreTile<RowsAreKeys> tile_of(const Work& work, Step step) const {
      ScoreTile<RowsAreKeys> tile{
          work.batch, step.head, {work.row, step.col()}, variants.shift_of(band)};
      if constexpr (ScoreMods<Config>::of_user || has_mask_mod) tile.find_positions_anew();
      return tile;
    }

    // From products to what the softmax takes. Returns what ScoreMods::chain needs.
    VIDRIAL_FN auto apply(Accumulator<Cols>& scores, const Work& work, Step step) {
      const auto tile = tile_of(work, step);
      const auto modified = variants.mods.apply(scores, tile);
      mask.apply(scores, step, tile);
      band.hide_outside(scores, tile.corner);
      variants.documents.hide_others(scores, within_document, work, step, tile.shift);
      return modified;
    }
  };
};

}  // namespace vidrial::attention
