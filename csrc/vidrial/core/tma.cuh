// Asynchronous copies between a tensor and shared tiles. One thread starts each copy.
#pragma once

#include <vidrial/arch/tma.cuh>
#include <vidrial/core/shared_tile.cuh>

namespace vidrial {

// A tensor that moves Rows x Cols elements of its last two dimensions at a time; T is const for an
// input. Past the tensor's edge a load gives zeros and a store writes nothing.
template <class T, int Rank, int Rows, int Cols>
struct Tma {
  static_assert(2 <= Rank && Rank <= abi::max_rank);
  static_assert(Rows <= 256, "TMA moves at most 256 rows at a time");
  using Tile = SharedTile<remove_const_t<T>, Rows, Cols>;
  static constexpr int bytes = Rows * Cols * sizeof(T);
  abi::TmaTensor raw;

  VIDRIAL_FN int size(int dim) const { return raw.shape[dim]; }
  VIDRIAL_FN void prefetch_map() const { arch::tma_prefetch_map(raw.map); }

  // `corner` indexes every dimension, in PyTorch's order. `done` must expect `bytes`.
  template <class View>
  VIDRIAL_FN void load(View to, const int (&corner)[Rank], arch::Barrier& done) const {
    for_each_panel(to, corner, [&](uint32_t address, const arch::TmaCoordinates& at) {
      arch::tma_load(address, raw.map, at, done);
    });
  }

  // The tile's writers must call arch::fence_shared_for_async first, and the tile stays in use
  // until arch::tma_wait_for_store_reads returns.
  template <class View>
  VIDRIAL_FN void store(const int (&corner)[Rank], View from) const {
    static_assert(!cuda::std::is_const_v<T>, "this tensor is an input");
    for_each_panel(from, corner, [&](uint32_t address, const arch::TmaCoordinates& at) {
      arch::tma_store(raw.map, at, address);
    });
    arch::tma_commit_stores();
  }

 private:
  template <class View, class F>
  static VIDRIAL_FN void for_each_panel(View view, const int (&corner)[Rank], F&& f) {
    static_assert(View::rows == Rows && View::cols == Cols && View::row_major &&
                      View::swizzle_bytes == Tile::swizzle_bytes,
                  "the view does not match the tensor's box");
    unroll<Cols / Tile::panel>([&](int panel) {
      arch::TmaCoordinates at = {};
      unroll<Rank>([&](int dim) { at[dim] = corner[Rank - 1 - dim]; });
      at[0] += panel * Tile::panel;
      f(view.origin + View::bytes_to(0, panel * Tile::panel), at);
    });
  }
};

}  // namespace vidrial
