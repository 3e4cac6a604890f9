// What TMA's load does, by cp.async: whole warps copy a tile in pieces of 16 bytes.
#pragma once

#include <vidrial/core/global.cuh>
#include <vidrial/core/shared_tile.cuh>

namespace vidrial {

// Copies Rows rows at a time of one matrix into a Tile, with zeros past the matrix's edge.
// Neighbouring lanes take a row of a panel, which is one line of global memory.
template <class Tile, int Rows, int Warps, class T>
class TileCopier {
  using View = typename Tile::View;
  static constexpr int piece = 16 / sizeof(T), threads = Warps * warp_threads;
  static constexpr int lanes = Tile::panel / piece, together = ceil_div(threads, lanes);
  static constexpr bool swizzled = Tile::swizzle_bytes != no_swizzle;

 public:
  VIDRIAL_FN explicit TileCopier(GlobalView<T, piece> matrix) : matrix(matrix) { move_to(matrix); }

  // To a matrix of the same shape and strides. Only one pointer then needs registers.
  VIDRIAL_FN void move_to(GlobalView<T, piece> other) { start = &other[own()]; }

  // The matrix begins at `inset` in the tile, which has zeros above it and to its left too.
  VIDRIAL_FN void load(View to, int first_row, Place inset = {}) const {
    const T* source = start + first_row * matrix.row_stride;
    const auto bytes_at = [&](Place p) {
      // The row's test comes first, or the rest is kept in registers across the caller's loop.
      const bool begun = p.row >= inset.row && p.col >= inset.col;
      const int cols = begun && first_row + p.row < matrix.rows ? matrix.cols : 0;
      return min(max(cols - p.col, 0), piece) * int(sizeof(T));
    };
    const auto copy_rows = [&](int row, bool inside) {
      // The swizzle repeats every eight rows, so the rest of an address is a constant.
      const Place p{own().row + row % 8, own().col};
      const uint32_t line =
          View::bytes_to(row / 8 * 8, 0) +
          (Rows % 8 ? to.address(p.row, p.col) : to.address_from_eighth_line(p.row, p.col));
      unroll<View::cols / Tile::panel>([&](int panel) {
        const int col = panel * Tile::panel;
        const uint32_t at = line + View::bytes_to(0, col);
        if (Rows % together && own().row + row >= Rows) return;
        if (inside) arch::copy_piece(at, source + col);
        else arch::copy_piece(at, source + col, bytes_at({own().row + row, own().col + col}));
      });
      source += together * matrix.row_stride;
    };

    if constexpr (!swizzled) {
      for (int i = threadIdx.x % threads; i < Rows * lanes; i += threads) {
        const Place p{i / lanes, i % lanes * piece};
        arch::copy_piece(to.address(p.row, p.col), source + p.row * matrix.row_stride + p.col,
                         bytes_at(p));
      }
    } else if (first_row + Rows <= matrix.rows && matrix.cols >= View::cols && inset.row <= 0 &&
               inset.col <= 0) [[likely]] {
      unroll<ceil_div(Rows, together)>([&](int i) { copy_rows(i * together, true); });
    } else {
#pragma unroll 1
      for (int row = 0; row < Rows; row += together) copy_rows(row, false);
    }
  }

  // The tile at `corner`, which may lie anywhere. Unless the matrix `exists`, it is all zeros.
  template <int Rank>
  static VIDRIAL_FN void load(View to, Global<T, Rank, piece> tensor, const int (&corner)[Rank],
                              bool exists) {
    const int row = corner[Rank - 2], col = corner[Rank - 1];
    auto matrix = tensor.matrix_at(corner);
    if (!exists) matrix.rows = 0;
    TileCopier(matrix).load(to, 0, {-max(row, -Rows), -max(col, -View::cols)});
  }

 private:
  static VIDRIAL_FN Place own() {
    const unsigned thread = swizzled ? threadIdx.x % threads : 0;
    return {int(thread / lanes), int(thread % lanes * piece)};
  }

  const GlobalView<T, piece> matrix;
  const T* start;
};

}  // namespace vidrial
