// The policies that a config selects, which the forward and the backward share. An absent feature
// is a type that does nothing.
#pragma once

#include <vidrial/attention/roles.cuh>
#include <vidrial/attention/tile_scheduler.cuh>
#include <vidrial/attention/variants/alibi.cuh>
#include <vidrial/attention/variants/band.cuh>
#include <vidrial/attention/variants/documents.cuh>
#include <vidrial/attention/variants/dropout.cuh>
#include <vidrial/attention/variants/mask.cuh>
#include <vidrial/attention/variants/softcap.cuh>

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
  using Cap = conditional_t<Config::softcap, Softcap, NoCap>;
  using Slopes = conditional_t<Config::alibi, Alibi, NoAlibi>;
  using Packing = conditional_t<Config::documents, Documents<RowsAreKeys>, NoDocuments>;
  // The narrowest tile is for when shared memory is short.
  static constexpr int bias_stages = Cols == 16 && !Config::mma_m ? 1 : 2;
  using Mask = conditional_t<
      !Config::masked, NoMask<Rows, Cols>,
      conditional_t<is_same_v<MaskType, bool>, BitMask<Rows, Cols>,
                    Bias<MaskType, Rows, Cols, bias_stages, RowsAreKeys, LoadingWarps>>>;
  using Drop = conditional_t<Config::dropout, Dropout<Cols, RowsAreKeys>, NoDropout<Cols>>;

  const BlockKinds& kinds;
  const typename Mask::Tensor& mask;
  const Seeds& seeds;
  int lower, upper;  // of the band
  int shift;         // from a row to the column of its diagonal, unless the sequences are ragged
  // A score is multiplied by cap_scale under a softcap, then by bias_scale under a bias, and last
  // by exponent_scale, which includes log2(e). All are positive.
  float cap_scale, bias_scale, exponent_scale;
  int dropout_threshold;
  float dropout_rescale;
  Slopes alibi;
  Packing documents;
  Sequences sequences;

  static VIDRIAL_FN Variants assemble(const BlockKinds& kinds, const typename Mask::Tensor& mask,
                                      const Seeds& seeds, int lower, int upper, int shift,
                                      float cap_scale, float bias_scale, float exponent_scale,
                                      int threshold, float rescale, Slopes alibi, Packing documents,
                                      Sequences sequences) {
    return {kinds,      mask,           seeds,     lower,   upper, shift,     cap_scale,
            bias_scale, exponent_scale, threshold, rescale, alibi, documents, sequences};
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
    const Cap cap;
    Mask mask;
    Drop dropout;

    VIDRIAL_FN Scoring(const Variants& variants, typename Mask::Shared& shared, int warpgroup)
        : variants(variants),
          cap{variants.cap_scale},
          mask(shared, variants.mask, variants.bias_scale, warpgroup),
          dropout(variants.seeds, variants.dropout_threshold, variants.dropout_rescale) {}

    VIDRIAL_FN void begin(const Assignment& work) {
      band = variants.band(work);
      within_document = variants.documents.seen_by_all(work, variants.shift_of(band));
      dropout.begin(work);
    }

    // From products to what the softmax takes. Returns what Cap::chain needs.
    VIDRIAL_FN auto apply(Accumulator<Cols>& scores, const Work& work, Step step) {
      const auto capped = cap.apply(scores);
      const int shift = variants.shift_of(band);
      variants.alibi.apply(scores, work.batch, [&](int row) {
        return Diagonal{step.head, work.row + row + shift - step.col()};
      });
      mask.apply(scores, step);
      band.hide_outside(scores, {work.row, step.col()});
      variants.documents.hide_others(scores, within_document, work, step, shift);
      return capped;
    }
  };
};

}  // namespace vidrial::attention
