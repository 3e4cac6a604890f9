// TMA that stops at a row which the kernel chooses, such as the end of a sequence.
#pragma once

#include <vidrial/core/tma.cuh>

namespace vidrial {

// To Hopper's hardware, this tensor has only the rows of one box. A copy with n rows too few starts
// at row n, and so runs over that edge by n. Two more dimensions then add whatever 64-bit offset
// puts row n in its place. Only one end of a box can be cut that way, so a negative row traps.
//
// In all else it is a Tma, except that a leading dimension of size 1 is broadcast to any index.
// A tile may be loaded as several boxes of BoxRows rows, each at least 128 bytes in a panel.
template <class T, int Rank, int Rows, int Cols, int BoxRows = Rows>
struct RaggedTma : private Tma<T, Rank, Rows, Cols> {
  using Plain = Tma<T, Rank, Rows, Cols>;
  using Plain::bytes, Plain::global, Plain::prefetch_map, Plain::size;
  using typename Plain::Tile;
  static constexpr int box_rows = BoxRows, boxes = Rows / BoxRows;
  static_assert(Rows % BoxRows == 0 && BoxRows * Tile::swizzle_bytes % 128 == 0,
                "a RaggedTma's box must divide its Rows, and hold a multiple of 128 bytes");

  // As a Tma of just these rows.
  struct Slice {
    static constexpr int bytes = Plain::bytes;
    const RaggedTma& tensor;
    Range rows;

    template <class View>
    VIDRIAL_FN void load(View to, const int (&corner)[Rank], arch::Barrier& done,
                         Reuse reuse = Reuse::likely, int box = 0) const {
      static_assert(Plain::template check_view<View>());
      to.origin += View::bytes_to(box * BoxRows, 0);
      if constexpr (Arch::has_tma) {
        for_each_panel(to, corner, [&](uint32_t address, const arch::TmaCoordinates& at) {
          arch::tma_load(address, tensor.raw.map, at, done, reuse);
        });
      } else {
        TileCopier<Tile, BoxRows, 1, T>::load({to.origin}, rows_of(tensor.global(), rows), corner,
                                              has_matrix(corner));
      }
    }

    VIDRIAL_FN void prefetch(const int (&corner)[Rank]) const {
      static_assert(boxes == 1, "a RaggedTma of several boxes can only load");
      if constexpr (Arch::has_tma) {
        for_each_panel(typename Tile::View{}, corner,
                       [&](uint32_t, const arch::TmaCoordinates& at) {
                         arch::tma_prefetch(tensor.raw.map, at);
                       });
      }
    }

    template <class View>
    VIDRIAL_FN void store(const int (&corner)[Rank], View from) const {
      static_assert(Arch::has_tma && !cuda::std::is_const_v<T> && boxes == 1,
                    "a RaggedTma stores only on Hopper, to an output, and as one box");
      for_each_panel(from, corner, [&](uint32_t address, const arch::TmaCoordinates& at) {
        arch::tma_store(tensor.raw.map, at, address);
      });
      arch::tma_commit_stores();
    }

   private:
    VIDRIAL_FN bool has_matrix(const int (&corner)[Rank]) const {
      if (corner[Rank - 2] < 0) __trap();
      bool has = true;
      unroll<Rank - 2>([&](int dim) {
        has &= unsigned(corner[dim]) < tensor.size(dim) || tensor.size(dim) == 1;
      });
      return has;
    }

    template <class View, class F>
    VIDRIAL_FN void for_each_panel(View view, const int (&corner)[Rank], F&& f) const {
      static_assert(Plain::template check_view<View>());
      const auto& stride = tensor.raw.tensor.stride;
      const int row = rows.begin + corner[Rank - 2];
      const int missing =
          has_matrix(corner) ? min(max(row + BoxRows - rows.end, 0), BoxRows) : BoxRows;
      int64_t elements = (row - missing) * stride[Rank - 2];
      unroll<Rank - 2>([&](int dim) { elements += corner[dim] * stride[dim]; });
      const uint64_t offset = elements * sizeof(T);  // a negative one wraps around
      arch::TmaCoordinates at = {corner[Rank - 1], missing,
                                 int(offset >> abi::ragged_low_shift) & (1 << abi::ragged_bits) - 1,
                                 int(offset >> abi::ragged_high_shift)};
      detail::for_each_panel(view, at, f);
    }
  };
};

template <class T, int Rank, int Rows, int Cols, int BoxRows>
VIDRIAL_FN auto rows_of(const RaggedTma<T, Rank, Rows, Cols, BoxRows>& tensor, Range rows) {
  return typename RaggedTma<T, Rank, Rows, Cols, BoxRows>::Slice{tensor, rows};
}

template <bool Ragged, class T, int Rank, int Rows, int Cols, int Warps = 1>
using MaybeRaggedTma =
    conditional_t<Ragged, RaggedTma<T, Rank, Rows, Cols>, Tma<T, Rank, Rows, Cols, Warps>>;

}  // namespace vidrial
