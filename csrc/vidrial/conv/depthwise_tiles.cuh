// How a depthwise convolution is cut into tiles. A thread has one channel and a tile of outputs in
// registers, and loads each input of that tile once. So it needs no alignment, and any strides do.
#pragma once

#include <vidrial/core/global.cuh>

namespace vidrial::conv {

// One spatial dimension of a tile, under Taps taps of the filter. Transposed, its outputs are the
// gradient of a convolution's input. Step is the stride where neighbouring outputs share inputs.
// With a Step of 0 each product has its own input, and any stride and dilation will do.
template <int Outputs, int Taps, int Step, bool Transposed>
struct DepthwiseAxis {
  static constexpr int taps = Taps, phases = Transposed && Step ? Step : 1;
  static constexpr int outputs = round_up(Outputs, phases), behind = (Taps - 1) / phases;
  static constexpr int inputs = !Step        ? outputs * Taps
                                : Transposed ? outputs / phases + behind
                                             : (outputs - 1) * Step + Taps;
  int stride, padding, dilation;

  static VIDRIAL_FN DepthwiseAxis assemble(int stride, int padding, int dilation) {
    return {stride, padding, dilation};
  }

  // Which joins an input of the tile to an output. It may lie outside [0, Taps).
  static constexpr VIDRIAL_FN int tap(int input, int output) {
    if (!Step) return input - output * Taps;
    return Transposed ? output - (input - behind) * Step : input - output * Step;
  }

  // Every tile starts in the same phase of the stride, so the first may start before 0.
  VIDRIAL_FN int tiles(int size) const { return ceil_div(size + padding % phases, outputs); }
  VIDRIAL_FN int start(int tile) const { return tile * outputs - padding % phases; }

  // Of an input of the tile at `start`. One that does not exist lies outside the tensor.
  VIDRIAL_FN int position(int start, int first_tap, int input) const {
    if constexpr (Step && Transposed) return (start + padding - first_tap) / Step - behind + input;
    if constexpr (Step) return start * Step - padding + first_tap + input;
    const int output = start + input / Taps,
              offset = (first_tap + input % Taps) * dilation - padding;
    if constexpr (!Transposed) return unsigned(output) * stride + offset;
    return (output - offset) % stride == 0 ? (output - offset) / stride : -1;
  }
};

// Tensors are (batch, channel, depth, row, column). A block has a few channels, each with some
// tiles at a time. Its lanes lie along whichever of the two is contiguous in the input.
template <class Config>
struct DepthwiseTiles {
  using T = typename Config::dtype;
  using Image = Global<const T, 5>;
  using Point = cuda::std::array<int, 3>;
  static constexpr bool transposed = Config::transposed;
  using Depth = DepthwiseAxis<1, Config::depth_taps, Config::depth_step, transposed>;
  using Rows = DepthwiseAxis<Config::rows, Config::row_taps, Config::row_step, transposed>;
  using Cols = DepthwiseAxis<Config::cols, Config::col_taps, Config::col_step, transposed>;
  static constexpr int threads = 128, channels = Config::channels_last ? warp_threads : 4;
  static constexpr int tiles = threads / channels, taps = Depth::taps * Rows::taps * Cols::taps;
  static constexpr int outputs = Depth::outputs * Rows::outputs * Cols::outputs;
  Depth depth;
  Rows rows;
  Cols cols;

  struct Tile {
    int batch;
    Point start;
  };

  static VIDRIAL_FN DepthwiseTiles assemble(Depth depth, Rows rows, Cols cols) {
    return {depth, rows, cols};
  }

  static VIDRIAL_FN int own_channel() {
    return Config::channels_last ? threadIdx.x % channels : threadIdx.x / tiles;
  }
  static VIDRIAL_FN int own_tile() {
    return Config::channels_last ? threadIdx.x / channels : threadIdx.x % tiles;
  }

  // Of one channel of the output.
  VIDRIAL_FN int count(const auto& out) const {
    return out.size(0) * depth.tiles(out.size(2)) * rows.tiles(out.size(3)) *
           cols.tiles(out.size(4));
  }
  VIDRIAL_FN Tile tile(const auto& out, int index) const {
    const auto [col, row, plane, batch] =
        unravel(index, cols.tiles(out.size(4)), rows.tiles(out.size(3)), depth.tiles(out.size(2)));
    return {batch, {depth.start(plane), rows.start(row), cols.start(col)}};
  }

  // A filter with more taps than registers hold is cut into equal slices.
  static VIDRIAL_FN int slices(const Image& weight) {
    return Config::sliced ? weight.size(2) * weight.size(3) * weight.size(4) / taps : 1;
  }
  // Where a tap of a slice lies in the filter.
  static VIDRIAL_FN Point tap_of(const Image& weight, int slice, int tap = 0) {
    const auto [col, row, plane] = unravel(tap, Cols::taps, Rows::taps);
    if constexpr (!Config::sliced) return {plane, row, col};
    const auto at = unravel(slice, weight.size(4) / Cols::taps, weight.size(3) / Rows::taps);
    return {at[2] * Depth::taps + plane, at[1] * Rows::taps + row, at[0] * Cols::taps + col};
  }

  // Calls f(output, point, inside, address) for each output of a tile.
  template <class U>
  static VIDRIAL_FN void for_each_output(const Global<U, 5>& out, int channel, Tile tile,
                                         auto&& f) {
    unroll<Depth::outputs * Rows::outputs>([&](int line) {
      const int plane = tile.start[0] + line / Rows::outputs;
      const int row = tile.start[1] + line % Rows::outputs;
      const Line<U> own(out, tile.batch, channel, {plane, row, tile.start[2]}, false);
      unroll<Cols::outputs>([&](int i) {
        const int col = tile.start[2] + i;
        f(line * Cols::outputs + i, Point{plane, row, col}, own.has(col), own.at(col));
      });
    });
  }

  // Calls f(output, tap, input) for each product of a tile and a slice. Padding is zeros.
  VIDRIAL_FN void for_each_product(const Image& in, int channel, Tile tile, Point first_tap,
                                   auto&& f) const {
    const auto for_each_tap = []<class Axis>(const Axis&, int input, auto&& g) {
      unroll<Axis::outputs>([&](int output) {
        if (const int tap = Axis::tap(input, output); 0 <= tap && tap < Axis::taps) g(output, tap);
      });
    };
    unroll<Depth::inputs * Rows::inputs>([&](int line) {
      const int plane = line / Rows::inputs, row = line % Rows::inputs;
      const Point first{depth.position(tile.start[0], first_tap[0], plane),
                        rows.position(tile.start[1], first_tap[1], row),
                        cols.position(tile.start[2], first_tap[2], 0)};
      const Line<const T> own(in, tile.batch, channel, first, !Config::channels_last);
      float x[Cols::inputs];
      unroll<Cols::inputs>([&](int i) {
        const int col = cols.position(tile.start[2], first_tap[2], i);
        x[i] = read(own.has(col), own.at(col));
      });
      for_each_tap(depth, plane, [&](int out_plane, int plane_tap) {
        for_each_tap(rows, row, [&](int out_row, int row_tap) {
          unroll<Cols::inputs>([&](int i) {
            for_each_tap(cols, i, [&](int out_col, int col_tap) {
              f((out_plane * Rows::outputs + out_row) * Cols::outputs + out_col,
                (plane_tap * Rows::taps + row_tap) * Cols::taps + col_tap, x[i]);
            });
          });
        });
      });
    });
  }

  static VIDRIAL_FN float read(bool inside, const T* at) {
    uint32_t bits = 0;
    if (inside) bits = __ldg(reinterpret_cast<const unsigned short*>(at));
    return arch::unpack<T>(bits, false);
  }

 private:
  // One row of one channel, around the column `first`. Outside the tensor it is empty.
  template <class U>
  class Line {
   public:
    VIDRIAL_FN Line(const Global<U, 5>& image, int batch, int channel, Point first, bool contiguous)
        : origin(image.row(batch, channel, first[0], first[1]).origin),
          stride_bytes(sizeof(U) * (contiguous ? 1 : image.raw.stride[4])) {
      const bool exists = unsigned(first[0]) < image.size(2) && unsigned(first[1]) < image.size(3);
      size = exists ? image.size(4) : 0;
      // Opaque, or each element would multiply out the address of its row again.
      origin = arch::opaque(at(first[2])), first_col = first[2];
    }

    VIDRIAL_FN bool has(int col) const { return unsigned(col) < size; }
    VIDRIAL_FN U* at(int col) const {
      return (U*)((const char*)origin + int64_t(col - first_col) * stride_bytes);
    }

   private:
    U* origin;
    int first_col = 0;
    unsigned stride_bytes, size;
  };
};

}  // namespace vidrial::conv
