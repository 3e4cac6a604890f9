// From the live lengths to each block's tasks in decode. Every block gets the same number of tiles.
#pragma once

#include <vidrial/attention/decode/layouts.cuh>
#include <vidrial/attention/variants/band.cuh>
#include <vidrial/attention/variants/sequences.cuh>

namespace vidrial::attention {

// Some of the keys of one key head, for all the queries of as many of its heads as fill 64 rows.
struct DecodeTask {
  Piece piece;
  int batch, key_head, queries;
  Range heads;
  Range keys;  // among those that the mask visits, from a multiple of the tile
  int first_seen;
  Band<true, true> band;
};

template <class Config>
struct DecodeTasks {
  using L = DecodeLayouts<Config>;

  // A key head's `group` of heads makes `folds` tiles, of at most `most_heads` each.
  int key_heads, group, folds, most_heads, lower, upper;
  // So many neighbouring blocks take the same keys at the same time, each for another fold. All but
  // one then find them in the L2 cache.
  int folds_together;
  RaggedSequences sequences;
  typename L::Mask mask;

  static VIDRIAL_FN DecodeTasks assemble(int key_heads, int group, int folds, int most_heads,
                                         int lower, int upper, int folds_together,
                                         RaggedSequences sequences, typename L::Mask mask) {
    sequences.packed = false;  // as it always is, but the compiler can now drop half the lookups
    return {key_heads, group, folds, most_heads, lower, upper, L::wide ? folds_together : 1,
            sequences, mask};
  }

  // Makes an index among the groups of such blocks one among all the blocks.
  VIDRIAL_FN int interleaved(int index) const {
    return index * folds_together + blockIdx.x % folds_together;
  }

  template <class F>
  VIDRIAL_FN void for_each(F&& f) const {
    const int rows = most_heads * sequences.row_capacity;
    const MergeCost cost{keys_a_merge / L::key_tile, rows * (keys_a_merged_row / L::key_tile)};
    const auto describe = [&](int batch) { return Description(sequence(batch)); };
    const auto attend = [&](const Piece& piece, const Description& description) {
      const Sequence own = recall(piece.problem, description);
      const auto [fold, key_head] = unravel(interleaved(piece.reduction), folds);
      const int first_head = key_head * group + fold * most_heads;
      const Range heads{first_head, min(first_head + most_heads, (key_head + 1) * group)};
      const Range keys{own.origin() + piece.steps.begin * L::key_tile,
                       own.origin() + piece.steps.end * L::key_tile};
      f(DecodeTask{piece, piece.problem, key_head, own.queries, heads, keys, own.first_seen,
                   own.band});
    };
    stream_k(sequences.batches, key_heads * folds / folds_together, describe, cost, attend,
             {blockIdx.x / folds_together, gridDim.x / folds_together});
  }

 private:
  // A merge takes about as long as attending to this many keys, and more for each row of each part.
  static constexpr int keys_a_merge = 256;
  static constexpr float keys_a_merged_row = 0.75f;

  struct Sequence {
    int queries, first_seen, visited;
    Band<true, true> band;  // its columns end with the last key that is seen

    VIDRIAL_FN int origin() const { return first_seen & -L::key_tile; }
    // One with no key takes a tile that is wholly hidden, and so gets its zeros.
    VIDRIAL_FN unsigned steps() const {
      return max(1u, unsigned(visited - origin() + L::key_tile - 1) / L::key_tile);
    }
  };

  // What the scheduler keeps of a sequence. With few registers, the rest is looked up again.
  struct Steps {
    unsigned count;

    Steps() = default;
    VIDRIAL_FN explicit Steps(const Sequence& sequence) : count(sequence.steps()) {}
    VIDRIAL_FN unsigned steps() const { return count; }
  };
  using Description = conditional_t<L::few_registers, Steps, Sequence>;

  VIDRIAL_FN Sequence recall(int /*batch*/, const Sequence& kept) const { return kept; }
  VIDRIAL_FN Sequence recall(int batch, Steps) const { return sequence(batch); }

  VIDRIAL_FN Sequence sequence(int batch) const {
    const auto own = sequences.assign({batch});
    const int queries = own.rows.size();
    const auto band = Band<true, true>::of(sequences, own, lower, upper);
    const Range seen = mask.narrow(batch, {band.begin(0), band.end(queries - 1)});
    const bool any = queries > 0 && seen.size() > 0;
    const int end = any ? seen.end : 0;
    return {queries, any ? seen.begin : 0, mask.visited(batch, end), {end, band.lower, band.upper}};
  }
};

}  // namespace vidrial::attention
