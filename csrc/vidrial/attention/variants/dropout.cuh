// The Dropout policy. Whether a weight stays depends on its sequence's seed, its head, its query
// and its key, and on nothing else. So every pass and every tiling finds the same mask.
// torch_vidrial/ops/attention/dropout.py computes it too.
#pragma once

#include <vidrial/attention/tile_iterator.cuh>
#include <vidrial/core/gemm.cuh>

namespace vidrial::attention {

using Seeds = Global<const int64_t, 1>;

template <int Cols>
struct NoDropout {
  VIDRIAL_FN NoDropout(const Seeds&, int /*threshold*/, float /*rescale*/) {}
  VIDRIAL_FN void begin(const Work&) {}
  VIDRIAL_FN float rescale() const { return 1; }

  template <class F>
  VIDRIAL_FN void for_each(const Work&, Step, F&& f) const {
    for_each_element<MmaPartition<mma_rows, Cols>>([&](Element e) { f(e, true); });
  }
};

// A weight stays if its 16 random bits reach `threshold`. One draw of 64 bits serves the queries i
// and i + 8 with the keys j and j + 8: a thread holds all four, whichever of the two are its rows.
template <int Cols, bool RowsAreKeys>
class Dropout {
  using P = MmaPartition<mma_rows, Cols>;
  static constexpr int next_row = 2, next_col = 4;  // how many values on those weights lie
  static_assert(P::offset(next_row).row == 8 && P::offset(next_col).col == 8 && Cols % 16 == 0);

 public:
  VIDRIAL_FN Dropout(const Seeds& seeds, int threshold, float rescale)
      : seeds(seeds), limit(uint32_t(threshold) << 16), factor(rescale) {}

  VIDRIAL_FN void begin(const Work& work) { seed = seeds.row()[{0, work.batch}]; }
  VIDRIAL_FN float rescale() const { return factor; }

  // Calls f(element, whether it stays).
  template <class F>
  VIDRIAL_FN void for_each(const Work& work, Step step, F&& f) const {
    for_each_element<P>([&](Element first) {
      if (first.value & (next_row | next_col)) return;
      const uint32_t row = work.row + place_of<P>(first).row;
      const uint32_t col = step.col() + place_of<P>(first).col;
      const uint32_t query = RowsAreKeys ? col : row, key = RowsAreKeys ? row : col;
      uint32_t words[2] = {query, key + uint32_t(seed >> 32)};
      philox(words, uint32_t(seed) + step.head);
      unroll<4>([&](int i) {
        const int second_query = i / 2, second_key = i % 2;
        const int value = first.value + second_query * (RowsAreKeys ? next_col : next_row) +
                          second_key * (RowsAreKeys ? next_row : next_col);
        f(Element{value, P::slot_of(value)}, words[second_query] << 16 * second_key >= limit);
      });
    });
  }

 private:
  // Philox 2x32 (Salmon, Moraes, Dror and Shaw, 2011), with seven rounds.
  static VIDRIAL_FN void philox(uint32_t (&words)[2], uint32_t key) {
    unroll<7>([&](int round) {
      const uint64_t product = uint64_t(words[0]) * 0xd256d193u;
      words[0] = uint32_t(product >> 32) ^ (key + round * 0x9e3779b9u) ^ words[1];
      words[1] = uint32_t(product);
    });
  }

  const Seeds& seeds;
  const uint32_t limit;
  const float factor;
  uint64_t seed;
};

}  // namespace vidrial::attention
