// The symmetric square of a token, and the order of its features.
//
// The tensor cores take it as pairs of blocks of eight coordinates: feature 8 u + w of the pair
// (high, low), with low <= high, is x[8 high + u] x[8 low + w]. Features are always bfloat16, since
// a float16 can hold neither a product of two nor a long sum.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::retention {

inline constexpr int block_size = 8, pair_features = block_size * block_size;

struct Pair {
  int high, low;
};

// Pairs are numbered (0, 0), (1, 0), (1, 1), (2, 0), ..., and so are the rows of a user's state.
constexpr VIDRIAL_FN int pairs_below(int high) { return high * (high + 1) / 2; }
VIDRIAL_FN int number_of(int a, int b) { return pairs_below(max(a, b)) + min(a, b); }
VIDRIAL_FN Pair pair_at(int number) {
  const int high = (arch::approximate_sqrt(8 * number + 2) - 1) / 2;
  return {high, number - pairs_below(high)};
}

// A pair off the diagonal stands for its mirror image too.
VIDRIAL_FN float copies_of(Pair pair) { return pair.high == pair.low ? 1 : 2; }

template <class Config>
struct Sizes {
  using T = typename Config::dtype;
  static constexpr int blocks = Config::head_size / block_size, pairs = pairs_below(blocks);
  // A state has one more column than the values, for the denominator. As N of a product that takes
  // eight, and as K sixteen.
  static constexpr int wide = Config::value_size + 8, deep = Config::value_size + mma_depth;

  using Tokens = Tma<const T, 4, mma_rows, Config::head_size>;
  using Operands = Tma<const bfloat16, 4, mma_rows, round_up(wide, 32)>;
};

// Two bfloat16 in a register.
struct Twin {
  uint32_t word;

  template <class T>
  static VIDRIAL_FN Twin of(uint32_t word) {
    if constexpr (is_same_v<T, bfloat16>) return {word};
    else return {arch::pack<bfloat16>(arch::unpack<T>(word, 0), arch::unpack<T>(word, 1))};
  }
  VIDRIAL_FN Twin both(bool second) const { return {arch::repeat_half(word, second)}; }
  VIDRIAL_FN uint32_t operator*(Twin other) const { return arch::multiply_pairs(word, other.word); }
};

using Features = MmaFragment<bfloat16, pair_features>;

// Of a tile of tokens, a thread's two coordinates of one block, in both of its rows.
template <class T, class View>
VIDRIAL_FN auto share_of_block(View tokens, int block) {
  MmaFragment<T, block_size> x;
  load(x, tokens.template col_group<block_size>(block));
  return x;
}

// All eight coordinates of one block, in both of a thread's rows.
template <class T>
struct WholeBlock {
  using P = MmaPartition<mma_rows, block_size>;
  uint32_t words[P::slots][block_size / 2];

  template <class View>
  VIDRIAL_FN WholeBlock(View tokens, int block) {
    for_each_row<P>([&](Element e) {
      const Place start{place_of<P>(e).row, block * block_size};
      detail::read_vector<block_size / 2>(words[e.slot],
                                          detail::shared_pointer<uint32_t>(tokens, start));
    });
  }
  VIDRIAL_FN float at(int slot, int u) const { return arch::unpack<T>(words[slot][u / 2], u % 2); }
  VIDRIAL_FN Twin twice(int slot, int u) const {
    return Twin::of<T>(words[slot][u / 2]).both(u % 2);
  }
};

// Tokens by the features of one pair.
template <class T>
VIDRIAL_FN Features features_of(const WholeBlock<T>& high, const MmaFragment<T, block_size>& low) {
  Features features;
  unroll<2 * block_size>([&](int word) {
    const int slot = word % 2, u = word / 2;
    features.words()[word] = high.twice(slot, u) * Twin::of<T>(low.words()[slot]);
  });
  return features;
}

// One block of a tile, transposed, for a warp: the lanes of row u hold coordinate u of each token.
template <class T>
struct TransposedBlock {
  uint32_t words[mma_rows / 8];

  template <class View>
  VIDRIAL_FN TransposedBlock(View tokens, int block) {
    unroll<2>([&](int half) {
      const uint32_t row = tokens.address(half * warp_threads + lane_index(), block * block_size);
      arch::load_matrices_transposed(words + 4 * half, row);
    });
    unroll<mma_rows / 8>([&](int i) { words[i] = Twin::of<T>(words[i]).word; });
  }
  // Sets the first `count` tokens to 0.
  VIDRIAL_FN void clear(int count) {
    unroll<mma_rows / 8>([&](int i) {
      const int halves = count - 8 * i - lane_index() % 4 * 2;
      words[i] &= halves <= 0 ? ~0u : halves == 1 ? 0xffff0000u : 0;
    });
  }
  VIDRIAL_FN Twin from_row(int w, int i) const {
    return {__shfl_sync(~0u, words[i], 4 * w + lane_index() % 4)};
  }
};

// Features by tokens. Row u of a warp is feature 8 u + w of its pair, and row 8 + u the next one.
template <class T>
VIDRIAL_FN Features features_of(const TransposedBlock<T>& high, const TransposedBlock<T>& low,
                                int w) {
  Features features;
  unroll<2 * block_size>([&](int word) {
    const int slot = word % 2, i = word / 2;
    features.words()[word] = Twin{high.words[i]} * low.from_row(w + slot, i);
  });
  return features;
}

}  // namespace vidrial::retention
