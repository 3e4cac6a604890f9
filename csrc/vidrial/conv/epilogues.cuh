// From a convolution's sums to an image.
#pragma once

#include <vidrial/conv/fast_divmod.cuh>
#include <vidrial/matmul/fused.cuh>

namespace vidrial::conv {

using matmul::Task;

// Into a (N, D, H, W, C) tensor with any strides. A row is a place among `pixels`, and is dropped
// if that lies past the tensor's W. A product's columns are the channels of a group.
template <class Config>
struct ByPixels {
  using T = typename Config::dtype;
  static constexpr int vector = Config::aligned_output ? 8 : 1, group_cols = 32;
  using Tensor = Global<T, 5, vector>;
  using Shared = Absent;
  const Tensor& out;
  Extents pixels;
  int channels;  // of a group

  static VIDRIAL_FN ByPixels assemble(const Tensor& out, Extents pixels, int channels) {
    return {out, pixels, channels};
  }
  VIDRIAL_FN void start() {}
  static VIDRIAL_FN void finish() {}

  // For a Fused function.
  VIDRIAL_FN Place place_in_output(const Task& element) const {
    const auto [row, col] = element.corner;
    return {row - Config::halo * pixels.sizes[0].quotient(row), element.batch * channels + col};
  }

  template <class P>
  VIDRIAL_FN void write(const Task& task, const Fragment<float, P>& sums, Shared&, int) const {
    const int64_t step = vector > 1 ? 1 : out.raw.stride[4];
    T* const first =
        static_cast<T*>(out.raw.data) + (task.batch * channels + task.corner.col) * step;
    PerRow<T*, P> rows;
    PerRow<int, P> ends;
    for_each_row<P>([&](Element e) {
      const Point point = pixels.unravel(task.corner.row + place_of<P>(e).row);
      const bool exists = point.volume < out.size(0) && point.at[0] < out.size(3);
      rows[e] = first + offset_of(point, out.raw);
      ends[e] = exists ? channels - task.corner.col : 0;
    });
    if constexpr (vector > 1) {
      auto wide = widen(convert<T>(sums));
      using Wide = typename decltype(wide)::Partition;
      unroll<Wide::values / vector>([&](int i) {
        const Element e{i * vector, Wide::slot_of(i * vector)};
        const int col = place_of<Wide>(e).col;
        uint32_t words[4];
        unroll<4>([&](int word) { words[word] = wide.words()[4 * i + word]; });
        arch::store_words_if(col < ends[e], rows[e] + col, words);
      });
    } else {
      for_each_element<P>([&](Element e) {
        const int col = place_of<P>(e).col;
        if (col < ends[e]) rows[e][col * step] = T(sums[e]);
      });
    }
  }
};

// Adds the bias, if there is one, before Plain writes. Unlike matmul::Biased it loads once for all
// rows and checks no bounds, which halves the instructions of a tile's epilogue.
template <class Config, class Plain>
struct ChannelBias : Plain {
  using T = typename Config::dtype;
  static constexpr int vector = Config::aligned_output ? 2 : 1;
  using Bias = Global<const T, 2, vector>;  // (groups, channels)
  const Bias& bias;

  static VIDRIAL_FN ChannelBias assemble(Plain plain, const Bias& bias) { return {plain, bias}; }

  template <class P>
  VIDRIAL_FN void write(const Task& task, Fragment<float, P>& sums, auto& shared,
                        int warpgroup) const {
    if (bias) {
      const auto own = bias.row(task.batch);
      const auto at = [&](int col) { return &own[{0, min(col, own.cols - vector)}]; };
      unroll<P::cols / 8>([&](int block) {
        const int col = task.corner.col + place_of<P>({4 * block, 0}).col;
        float pair[2];
        if constexpr (vector == 2) {
          const uint32_t word = __ldg(reinterpret_cast<const uint32_t*>(at(col)));
          unroll<2>([&](int i) { pair[i] = arch::unpack<T>(word, i); });
        } else {
          unroll<2>([&](int i) { pair[i] = float(*at(col + i)); });
        }
        unroll<4>([&](int i) { sums.values[4 * block + i] += pair[i % 2]; });
      });
    }
    Plain::write(task, sums, shared, warpgroup);
  }
};

// To the scheduler and the workspace, a warpgroup's mma_m groups of rows lie side by side. Plain
// gets each with its true corner.
template <class Config, class Plain>
struct ByRowGroups : Plain {
  static VIDRIAL_FN ByRowGroups assemble(Plain plain) { return {plain}; }

  template <class P>
  VIDRIAL_FN void write(const Task& task, Fragment<float, P>& sums, auto& shared,
                        int warpgroup) const {
    constexpr int mma_m = Config::mma_m, cols = cute::min(P::cols, Config::cols);
    const auto [col, first, tile] = unravel(task.corner.col, Config::cols, mma_m);
    unroll<P::cols / cols>([&](int i) {
      Task own = task;
      own.corner = {task.corner.row * mma_m + (first + i) * mma_rows, tile * Config::cols + col};
      auto group = matmul::col_group<cols>(sums, i);
      Plain::write(own, group, shared, warpgroup);
    });
  }

  // Brings a residual into the L2 cache under the main loop. All blocks would otherwise wait for
  // theirs at once.
  VIDRIAL_FN void prefetch(const Task& task) const {
    if constexpr (Config::fused) {
      const auto [row, half] = unravel(threadIdx.x % warpgroup_threads, mma_rows);
      unroll<Config::mma_m>([&](int i) {
        Task own = task;
        own.corner = {task.corner.row * Config::mma_m + i * mma_rows + row,
                      task.corner.col / Config::mma_m};
        this->function.with_direct_loads([&](const auto&... each) {
          (prefetch_row(each, this->place_in_output(own), half), ...);
        });
      });
    }
  }

 private:
  // Every other line of memory.
  template <class T, int RowDim, int ColDim, int Width>
  static VIDRIAL_FN void prefetch_row(matmul::DirectLoad<T, RowDim, ColDim, Width> load, Place p,
                                      int half) {
    if constexpr (RowDim == 0 && Width > 1) {
      constexpr int line = 128 / sizeof(T);
      const auto row = Global<const T, 2>{load.raw}.matrix().from(p.row, p.col + half * line);
      unroll<ceil_div(Config::cols, 2 * line)>([&](int i) {
        const Place at{0, 2 * i * line};
        if (row.contains(at) && (2 * i + half) * line < Config::cols) arch::prefetch(&row[at]);
      });
    }
  }
};

}  // namespace vidrial::conv
