// A bool mask for decode: a pass that packs it into bits and finds the span of keys that it keeps,
// and the policy that reads both.
#pragma once

#include <vidrial/attention/variants/mask_blocks.cuh>
#include <vidrial/core/copy.cuh>

namespace vidrial::attention {

// One block for each sequence.
template <class Config>
struct PackKeyMask {
  static constexpr int threads = 1024;
  static constexpr bool starts_early = true;
  using P = RowMajorPartition<1, threads * word_bits, 1, threads, word_bits>;

  struct Shared {
    Range kept;
  };

  // The mask is (batch, 1, query, key).
  static VIDRIAL_FN void run(Shared& shared, Global<const unsigned char, 4, Config::vector> mask,
                             Global<int, 4> bits, Global<int, 2> spans) {
    const auto rows = mask.matrix(blockIdx.x, 0);
    Range kept{rows.cols, 0};
    if (threadIdx.x == 0) shared.kept = kept;
    __syncthreads();
    arch::wait_for_earlier_kernels();

    for (int row = 0; row < rows.rows; ++row) {
      for (int col = 0; col < rows.cols; col += P::cols) {
        Fragment<unsigned char, P> part;
        load(part, rows.from(row, col));
        uint32_t word = 0;
        for_each_element<P>([&](Element e) { word |= (part[e] != 0) << e.value; });
        const int first = col + P::origin().col;
        if (first < rows.cols) bits.matrix(blockIdx.x, 0)[{row, first / word_bits}] = word;
        if (word) {
          kept = {min(kept.begin, first + __ffs(word) - 1),
                  max(kept.end, first + word_bits - __clz(word))};
        }
      }
    }
    kept = {__reduce_min_sync(~0u, kept.begin), __reduce_max_sync(~0u, kept.end)};
    if (lane_index() == 0)
      atomicMin(&shared.kept.begin, kept.begin), atomicMax(&shared.kept.end, kept.end);
    __syncthreads();
    if (threadIdx.x == 0) spans.row(blockIdx.x)[{0, 0}] = shared.kept.begin;
    if (threadIdx.x == 1) spans.row(blockIdx.x)[{0, 1}] = shared.kept.end;
  }
};

// Decode lays the keys that it visits end to end. With most policies, those are all up to an end.
struct EveryKey {
  VIDRIAL_FN int visited(int /*batch*/, int end) const { return end; }
  VIDRIAL_FN int key_at(int /*batch*/, int place) const { return place; }
};

struct NoKeyMask : EveryKey {
  static VIDRIAL_FN NoKeyMask assemble() { return {}; }
  VIDRIAL_FN Range narrow(int /*batch*/, Range keys) const { return keys; }

  template <class P>
  VIDRIAL_FN Absent rows(int /*batch*/, Range /*heads*/, int /*queries*/) const {
    return {};
  }
  template <class P>
  VIDRIAL_FN Absent fetch(Absent, int /*col*/) const {
    return {};
  }
  template <class P>
  static VIDRIAL_FN void apply(Fragment<float, P>&, Absent, const auto& /*tile*/) {}
};

// Both tensors are broadcast where they have size 1.
struct KeyMask : EveryKey {
  const Global<const int, 4>& bits;
  const Global<const int, 2>& spans;

  static VIDRIAL_FN KeyMask assemble(const Global<const int, 4>& bits,
                                     const Global<const int, 2>& spans) {
    return {{}, bits, spans};
  }

  VIDRIAL_FN Range narrow(int batch, Range keys) const {
    return {max(keys.begin, spans.row(batch)[{0, 0}]), min(keys.end, spans.row(batch)[{0, 1}])};
  }

  // Where this thread's rows of folded heads have their bits. A row past the last takes the
  // first's.
  template <class P>
  VIDRIAL_FN PerRow<const int*, P> rows(int batch, Range heads, int queries) const {
    const auto folded = bits.folded(batch, heads, queries);
    PerRow<const int*, P> starts;
    for_each_row<P>([&](Element e) {
      const Place start{place_of<P>(e).row, 0};
      starts[e] = &folded[folded.contains(start) ? start : Place{0, 0}];
    });
    return starts;
  }

  // For a tile of scores that starts at `col`, a multiple of its width. Past the end, any word will
  // do.
  template <class P>
  VIDRIAL_FN auto fetch(const PerRow<const int*, P>& starts, int col) const {
    const int skipped = P::cols < word_bits ? col % word_bits : 0;
    cuda::std::array<PerRow<int, P>, ceil_div(P::cols, word_bits)> words;
    unroll<ceil_div(P::cols, word_bits)>([&](int i) {
      const int word = min(col / word_bits + i, bits.size(3) - 1);
      for_each_row<P>([&](Element e) { words[i][e] = starts[e][word] >> skipped; });
    });
    return words;
  }

  template <class P, class Words>
  static VIDRIAL_FN void apply(Fragment<float, P>& scores, const Words& words,
                               const auto& /*tile*/) {
    for_each_element<P>([&](Element e) {
      const int col = P::offset(e.value).col;
      const uint32_t word = uint32_t(words[col / word_bits][e]) >> P::origin().col;
      scores[e] = word & 1u << col % word_bits ? scores[e] : -infinity;
    });
  }
};

}  // namespace vidrial::attention
