// A convolution's input as the `a` of a GEMM. That matrix is never written: it has a row for each
// window, and a column for each channel of each tap.
#pragma once

#include <vidrial/conv/fast_divmod.cuh>
#include <vidrial/core/im2col_tma.cuh>
#include <vidrial/matmul/operands.cuh>

namespace vidrial::conv {

using matmul::Task;

// From the matrix's rows and columns to places in the image.
struct Im2col {
  Extents windows, taps;
  int dilation[3];
  FastDivmod tap_cols;  // which may be more than a group's channels
  int group_channels;

  static VIDRIAL_FN Im2col assemble(Extents windows, Extents taps, int dilation_w, int dilation_h,
                                    int dilation_d, FastDivmod tap_cols, int group_channels) {
    return {windows, taps, {dilation_w, dilation_h, dilation_d}, tap_cols, group_channels};
  }
  VIDRIAL_FN int cols() const { return taps.count() * tap_cols.divisor; }

  // The first element of a row's window.
  VIDRIAL_FN Point window(int row, const Traversal& traversal) const {
    Point point = windows.unravel(row);
    unroll<3>([&](int i) { point.at[i] = point.at[i] * traversal.stride[i] + traversal.lower[i]; });
    return point;
  }

  // Its offset from there. Past the last tap, the `volume` counts on.
  VIDRIAL_FN Point tap(int index) const {
    Point point = taps.unravel(index);
    unroll<3>([&](int i) { point.at[i] *= dilation[i]; });
    return point;
  }

  template <class Tma>
  VIDRIAL_FN void load(const Tma& image, uint32_t to, int row, Point tap, int group, int channel,
                       arch::Barrier& done) const {
    const auto [at, n] = window(row, image.traversal);
    image.load(to, {group * group_channels + channel, at[0], at[1], at[2], n}, tap.at, done);
  }
};

// By TMA, for the forward and the input's gradient. A warpgroup sums mma_m groups of 64 rows.
//
// With a halo, a row of the image has that many more windows than outputs. The next tap along W is
// then the next row of the tile, so one load serves them all.
template <class Config>
struct ShiftedTiles {
  using T = typename Config::dtype;
  static constexpr int depth = Config::depth, taps = Config::halo + 1, mma_m = Config::mma_m;
  static constexpr int rows = Config::warpgroups * mma_m * mma_rows;
  using Image = Im2colTma<T, rows + Config::halo, depth>;
  using ATile = SharedTile<T, round_up(rows + Config::halo, 8), depth>;
  using B = matmul::Operand<T, Config::cols, depth>;
  static constexpr int barrier = 2;  // Gemm has the first
  using Sums = Accumulator<mma_m * Config::cols>;

  struct Stage {
    ATile a;
    typename B::Tile b[taps];
    static constexpr int loaded_bytes = Image::bytes + taps * B::Tensor::bytes;

    VIDRIAL_FN const Stage* view() const { return this; }
  };

  Image image;
  Im2col matrix;
  const typename B::Tensor& weights;

  static VIDRIAL_FN ShiftedTiles assemble(Image image, Im2col matrix,
                                          const typename B::Tensor& weights) {
    return {image, matrix, weights};
  }
  VIDRIAL_FN void prefetch_maps() const { image.prefetch_map(), weights.prefetch_map(); }

  // K runs through the taps for each `depth` channels. Past the last channel the image has zeros.
  VIDRIAL_FN void load(Stage& stage, const Task& task, int k, arch::Barrier& done) const {
    const int step = unsigned(k) / depth;
    const Point tap = matrix.tap(step);
    const int channel = tap.volume * depth, first = step - tap.volume * matrix.taps.count();
    matrix.load(image, stage.a.view().origin, task.corner.row * mma_m, tap, task.batch, channel,
                done);
    unroll<taps>([&](int i) {
      B::load(weights, stage.b[i].view(), task.batch, task.corner.col / mma_m,
              (first + i) * matrix.group_channels + channel, done, task.of_b);
    });
  }

  // The first of two warpgroups may keep a `lead` of some steps. The epilogue of each then runs
  // under the products of the other.
  template <class Reader>
  static VIDRIAL_FN void multiply(Sums& sums, Reader& stages, int warpgroup, Range k) {
    // The swizzle is one of the address, so a view may start at any row.
    using Rows = typename SharedTile<T, mma_rows, depth>::View;
    auto* const groups = reinterpret_cast<Accumulator<Config::cols>*>(&sums);
    const int steps = uniform(k.size()) / (taps * depth);
    const int meeting = warpgroup == 0 ? min(Config::lead, steps - 1) : 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (Config::lead && step == meeting) arch::named_barrier_wait(barrier, 2 * warpgroup_threads);
      stages.wait();
      const Stage& stage = *stages.tile();
      unroll<taps * mma_m>([&](int i) {
        const int tap = i / mma_m, group = i % mma_m;
        const int row = (warpgroup * mma_m + group) * mma_rows + tap;
        const uint32_t a = stage.a.view().origin + Rows::bytes_to(1, 0) * row;
        gemm_add(groups[group], Rows{a}, stage.b[tap].view(), step > 0 || tap > 0);
        if (i == mma_m - 1) {
          gemm_wait<mma_m>();
          if (step > 0) stages.release_previous();
        }
      });
      stages.advance();
    }
    gemm_wait(sums);
    stages.release_previous();
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<ATile>("a");
    facts.layout<typename B::Tile>("b");
  }
};

// By TMA, for the weight's gradient: the matrix is transposed, and K runs through its windows. Each
// warpgroup has 64 channels of one tap.
template <class Config>
struct TransposedTiles : matmul::PlainTiles<Config> {
  using B = typename matmul::PlainTiles<Config>::B;
  using Image = Im2colTma<typename Config::dtype, Config::depth, mma_rows>;
  Image image;
  Im2col matrix;
  const typename B::Tensor& d_out;

  static VIDRIAL_FN TransposedTiles assemble(Image image, Im2col matrix,
                                             const typename B::Tensor& d_out) {
    return {{}, image, matrix, d_out};
  }
  VIDRIAL_FN void prefetch_maps() const { image.prefetch_map(), d_out.prefetch_map(); }

  VIDRIAL_FN void load(auto& stage, const Task& task, int k, arch::Barrier& done) const {
    unroll<Config::warpgroups>([&](int i) {
      int col = task.corner.row + i * mma_rows;
      const int channel = matrix.tap_cols.take_from(col);
      const auto to = stage.a.view().template col_group<mma_rows>(i);
      matrix.load(image, to.origin, k, matrix.tap(col), task.batch, channel, done);
    });
    B::load(d_out, stage.b.view(), task.batch, task.corner.col, k, done, task.of_b);
  }
};

// By cp.async, for the multistage loop, transposed or not. Each 16 bytes may have another tap, so
// it suits few channels, and it takes any stride, padding and dilation.
template <class Config>
struct GatheredTiles : matmul::PlainTiles<Config> {
  using T = typename Config::dtype;
  using B = typename matmul::PlainTiles<Config>::B;
  static constexpr int piece = 16 / sizeof(T);
  using Image = Global<const T, 5, piece>;
  const Image& image;
  Traversal traversal;
  Im2col matrix;
  const typename B::Tensor& b;

  static VIDRIAL_FN GatheredTiles assemble(const Image& image, Traversal traversal, Im2col matrix,
                                           const typename B::Tensor& b) {
    return {{}, image, traversal, matrix, b};
  }

  VIDRIAL_FN void load(auto& stage, const Task& task, int k, auto part) const {
    // K is never negative. Its sign keeps the compiler from holding every window in registers.
    const int line = task.corner.row + (k >> 31);
    gather(stage.a.view(), task.batch, Config::transposed_a ? Place{k, line} : Place{line, k},
           part);
    B::load(b, stage.b.view(), task.batch, task.corner.col, k, part, task.of_b);
  }

 private:
  template <class View, int Threads, int Parts>
  VIDRIAL_FN void gather(View to, int group, Place corner,
                         matmul::CopyPart<Threads, Parts> part) const {
    constexpr int lanes = View::cols / piece;
    using P = RowMajorPartition<View::rows, View::cols, Threads / lanes, lanes, piece>;
    const auto [row, col] = P::origin();
    int index = corner.col + col;
    const int channel = matrix.tap_cols.take_from(index);
    const Point tap = matrix.tap(index);
    const T* const data = static_cast<const T*>(image.raw.data) + group * matrix.group_channels;
    unroll<P::slots>([&](int i) {
      if (i * Parts / P::slots != part.index) return;
      const int down = P::offset(i * piece).row;
      Point point = matrix.window(corner.row + row + down, traversal);
      bool inside = tap.volume == 0 && channel < matrix.group_channels;
      inside &= point.volume < image.size(0);
      unroll<3>([&](int d) { inside &= unsigned(point.at[d] += tap.at[d]) < image.size(3 - d); });
      const uint32_t at =
          to.address_from_eighth_line(row + down % 8, col) + to.bytes_to(down / 8 * 8, 0);
      arch::copy_piece(at, data + channel + offset_of(point, image.raw), inside ? 16 : 0);
    });
  }
};

}  // namespace vidrial::conv
