// TMA for tiles that every block of a cluster needs. Each block reads its share of the rows from
// the L2 cache, and sends it to all.
#pragma once

#include <vidrial/core/tma.cuh>

namespace vidrial {
namespace detail {

template <class T, int Rank, int Rows, int Cols, int Blocks>
struct MulticastTma : private Tma<T, Rank, Rows, Cols> {
  using Plain = Tma<T, Rank, Rows, Cols>;
  using Plain::bytes, Plain::global, Plain::loading_warps, Plain::prefetch_map, Plain::size;
  using typename Plain::Tile;
  static constexpr int box_rows = Rows / Blocks;
  static_assert(Rows % (8 * Blocks) == 0,
                "a MulticastTma needs a multiple of 8 rows for each block");

  // All the blocks make the same call, in the push of a Pipeline that they share. Each barrier
  // then gets the `bytes` of the whole tile.
  template <class View>
  VIDRIAL_FN void load(View to, const int (&corner)[Rank], arch::Barrier& done,
                       Reuse reuse = Reuse::likely) const {
    for_each_box(to, corner, blockIdx.x % Blocks, [&](uint32_t address, const auto& at) {
      arch::tma_multicast(address, this->raw.map, at, done, reuse, (1 << Blocks) - 1);
    });
  }

  // The whole tile, for this block only.
  template <class View>
  VIDRIAL_FN void load_alone(View to, const int (&corner)[Rank], arch::Barrier& done,
                             Reuse reuse = Reuse::likely) const {
    unroll<Blocks>([&](int share) {
      for_each_box(to, corner, share, [&](uint32_t address, const auto& at) {
        arch::tma_load(address, this->raw.map, at, done, reuse);
      });
    });
  }

  // Of this block's share.
  VIDRIAL_FN void prefetch(const int (&corner)[Rank]) const {
    for_each_box(typename Tile::View{}, corner, blockIdx.x % Blocks,
                 [&](uint32_t, const auto& at) { arch::tma_prefetch(this->raw.map, at); });
  }

 private:
  template <class View, class F>
  static VIDRIAL_FN void for_each_box(View view, const int (&corner)[Rank], int share, F&& f) {
    static_assert(Plain::template check_view<View>());
    arch::TmaCoordinates at = {};
    unroll<Rank>([&](int dim) { at[dim] = corner[Rank - 1 - dim]; });
    at[1] += share * box_rows;
    detail::for_each_panel(view.template row_group<box_rows>(share), at, f);
  }
};

}  // namespace detail

template <class T, int Rank, int Rows, int Cols, int Blocks>
using MulticastTma = conditional_t<Blocks == 1, Tma<T, Rank, Rows, Cols>,
                                   detail::MulticastTma<T, Rank, Rows, Cols, Blocks>>;

}  // namespace vidrial
