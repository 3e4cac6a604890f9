// A pass over a mask that says, for each block of 64 x 64, whether attention can skip the block or
// ignore the mask in it. It also packs a bool mask into bits, for a kernel whose rows are queries
// or, `by_keys`, keys.
#pragma once

#include <vidrial/attention/variants/mask_blocks.cuh>
#include <vidrial/core/copy.cuh>

namespace vidrial::attention {

template <class Config>
struct MaskSummary {
  using T = typename Config::mask_type;
  // Each thread reads a word's worth of neighbours.
  static constexpr int words_a_row = mask_block / word_bits;
  using P = RowMajorPartition<mask_block, mask_block, mask_block, words_a_row, word_bits>;
  static constexpr int threads = P::threads;
  static constexpr bool starts_early = true;
  static constexpr bool boolean = is_same_v<T, unsigned char>;

  struct Shared {
    uint32_t words[threads];
  };

  static VIDRIAL_FN void run(Shared& shared, Global<const T, 4, Config::vector> mask,
                             Global<unsigned char, 4> kinds, Global<int, 5> bits) {
    arch::wait_for_earlier_kernels();
    const auto [col, row, head, batch] =
        unravel(blockIdx.x, kinds.size(3), kinds.size(2), kinds.size(1));
    const auto block = mask.matrix(batch, head).from(row * mask_block, col * mask_block);
    unsigned char& kind = kinds.matrix(batch, head)[{row, col}];

    // One element settles most blocks of a bias, which then need not be read twice.
    if (const T first = block[{0, 0}]; is_kept(first) && is_altered(first)) {
      if (threadIdx.x == 0) kind = keeps | alters;
      return;
    }

    Fragment<T, P> part;
    load(part, block);
    uint32_t kept = 0, altered = 0;
    for_each_element<P>([&](Element e) {
      kept |= is_kept(part[e]) << e.value, altered |= is_altered(part[e]) << e.value;
    });
    const int inside = block.contains(P::origin()) ? block.cols - P::origin().col : 0;
    const uint32_t counted = inside < word_bits ? (1u << inside) - 1 : ~0u;
    shared.words[threadIdx.x] = kept;
    const bool any_kept = __syncthreads_or(kept & counted);
    const bool any_altered = __syncthreads_or(altered & counted);
    if (threadIdx.x == 0) kind = any_kept * keeps | any_altered * alters;

    if constexpr (boolean) {
      const uint32_t word = !any_kept ? 0 : !any_altered ? ~0u : word_of_scores(shared);
      bits.row(batch, head, row, col)[{0, int(threadIdx.x)}] = word;
    }
  }

 private:
  static VIDRIAL_FN bool is_kept(T x) { return boolean ? float(x) != 0 : float(x) != -infinity; }
  static VIDRIAL_FN bool is_altered(T x) { return boolean ? float(x) == 0 : float(x) != 0; }

  static VIDRIAL_FN uint32_t word_of_scores(const Shared& shared) {
    using Scores = MmaPartition<mask_block, mask_block>;
    uint32_t word = 0;
    for_each_element<Scores>([&](Element e) {
      const auto [row, col] = place_of<Scores>(e);
      const unsigned query = Config::by_keys ? col : row, key = Config::by_keys ? row : col;
      word |= (shared.words[query * words_a_row + key / word_bits] >> key % word_bits & 1)
              << e.value;
    });
    return word;
  }
};

}  // namespace vidrial::attention
