// Decode of up to 16 rows from an FP8 cache. Widening its tiles in shared memory would cost more
// than loading them, so each warp takes a quarter of a tile's keys, for all the rows, and widens
// them in its registers.
#pragma once

#include <vidrial/attention/softmax.cuh>
#include <vidrial/attention/variants/fp8_cache.cuh>

namespace vidrial::attention {

template <int HeadSize, int ValueSize>
class Fp8Warps {
  static constexpr int rows = 16, warps = warpgroup_threads / warp_threads;

 public:
  static constexpr int keys = warp_threads;  // for ldmatrix takes a row from each lane
  using P = MmaPartition<rows, keys>;
  using Scores = Fragment<float, P>;
  // A thread has the four neighbouring columns that are in a word of e4m3.
  using Queries = MmaPartition<rows, HeadSize, 4>;
  using Output = Fragment<float, MmaPartition<rows, ValueSize, 4>>;

  struct Shared {
    RowSums<P::slots> sums[warp_threads];
    float output[Output::Partition::values][warp_threads];
  };

  static VIDRIAL_FN int warp() { return warp_index() % warps; }

  template <class T>
  VIDRIAL_FN Fp8Warps(const Fragment<T, Queries>& given, float key_scale) {
    auto x = convert<float>(given);
    PerRow<float, P> top(0), factor;
    for_each_element<Queries>([&](Element e) { top[e] = fmaxf(top[e], fabsf(x[e])); });
    top = combine_threads<P>(top, Max{});
    for_each_row<P>([&](Element row) {
      const float unit = unit_for_float16(top[row]);
      factor[row] = arch::approximate_reciprocal(unit), scale[row] = unit * key_scale;
    });
    scale_rows(x, factor);
    queries = convert<float16>(x);
  }

  template <class View>
  VIDRIAL_FN Scores scores(View tile) const {
    Scores found = {};
    for_each_block<false>(tile, [&](int key, int col, uint32_t word) {
      const uint32_t* own = queries.words() + col / 4;
      const uint32_t a[] = {own[0], own[2], own[1], own[3]};
      multiply(found.values + key / 2, a, word);
    });
    return scale_rows(found, scale), found;
  }

  // ldmatrix transposes pairs of bytes, so the even and the odd columns are products of their own.
  template <class View>
  static VIDRIAL_FN void add_values(Output& output, const Scores& weights, View tile) {
    const auto halves = convert<float16>(weights);
    uint32_t earlier;
    for_each_block<true>(tile, [&](int key, int col, uint32_t word) {
      if (key % 16 == 0) return void(earlier = word);
      unroll<2>([&](int odd) {
        float* own = output.values + col / 2 + odd;
        float sums[] = {own[0], own[2], own[4], own[6]};
        multiply(sums, halves.words() + key / 16 * 4,
                 __byte_perm(earlier, word, odd ? 0x7531 : 0x6420));
        unroll<4>([&](int i) { own[2 * i] = sums[i]; });
      });
    });
  }

  // Gives the first warp the whole result. All must have met a barrier since the last call.
  static VIDRIAL_FN void combine(Shared& shared, Output& output, RowSums<P::slots>& sums,
                                 float exponent_scale, auto&& sync) {
    const int lane = lane_index();
#pragma unroll 1
    for (int other = 1; other < warps; ++other) {
      if (other > 1) sync();
      if (warp() == other) {
        shared.sums[lane] = sums;
        unroll<Output::Partition::values>(
            [&](int i) { shared.output[i][lane] = output.values[i]; });
      }
      sync();
      if (warp() > 0) continue;
      const auto [its_max, its_total] = shared.sums[lane];
      PerRow<float, P> own, its;
      for_each_row<P>([&](Element row) {
        const float top = fmaxf(sums.running_max[row], its_max[row]);
        own[row] = weight_of(sums.running_max[row], top, exponent_scale);
        its[row] = weight_of(its_max[row], top, exponent_scale);
        sums.running_max[row] = top;
        sums.total[row] = sums.total[row] * own[row] + its_total[row] * its[row];
      });
      for_each_element<typename Output::Partition>([&](Element e) {
        output[e] = output[e] * own[e] + shared.output[e.value][lane] * its[e];
      });
    }
  }

 private:
  static VIDRIAL_FN void multiply(float* d, const uint32_t* a, uint32_t four_e4m3) {
    const uint32_t b[] = {arch::widen_e4m3(four_e4m3, false), arch::widen_e4m3(four_e4m3, true)};
    arch::mma<float16>(d, a, b);
  }

  // Calls f(first key, first column, word) for each 8 x 16 bytes of this warp's keys.
  template <bool Transposed, class View>
  static VIDRIAL_FN void for_each_block(View tile, auto&& f) {
    static_assert(View::rows == warps * keys);
    const uint32_t first = tile.address_from_eighth_line(warp() * keys + lane_index(), 0);
    unroll<View::cols / 16>([&](int step) {
      uint32_t words[4];
      const uint32_t at = View::block_from(first, 0, 16 * step);
      Transposed ? arch::load_matrices_transposed(words, at) : arch::load_matrices(words, at);
      unroll<4>([&](int i) { f(8 * i, 16 * step, words[i]); });
    });
  }

  Fragment<float16, Queries> queries;
  PerRow<float, P> scale;
};

}  // namespace vidrial::attention
