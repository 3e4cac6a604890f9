// Asynchronous copies between a tensor and shared tiles. On Hopper one thread starts each.
// Elsewhere, or with several Warps, every thread of those warps has a share in a load.
#pragma once

#include <vidrial/core/tile_copy.cuh>

namespace vidrial {

using arch::Reuse;

namespace detail {

// Calls f(shared address, coordinates) for each panel of a view, starting from `at`.
template <class View, class F>
VIDRIAL_FN void for_each_panel(View view, arch::TmaCoordinates& at, F&& f) {
  constexpr int panel = View::swizzle_bytes == no_swizzle ? View::cols : View::panel;
  unroll<View::cols / panel>([&](int index) {
    f(view.origin + View::bytes_to(0, index * panel), at);
    at[0] += panel;
  });
}

}  // namespace detail

// A tensor that moves Rows x Cols elements of its last two dimensions at a time; T is const for an
// input. A corner indexes every dimension, in PyTorch's order, and its last index must be a
// multiple of 16 bytes. Outside the tensor, in any dimension and on either side, a load gives
// zeros.
template <class T, int Rank, int Rows, int Cols, int Warps = 1>
struct Tma {
  static_assert(2 <= Rank && Rank <= abi::max_rank, "a Tma has from 2 to 5 dimensions");
  static_assert(Rows <= 256, "TMA moves at most 256 rows at a time");
  using Tile = SharedTile<remove_const_t<T>, Rows, Cols>;
  using Copier = TileCopier<Tile, Rows, Warps, T>;
  static constexpr int bytes = Rows * Cols * sizeof(T), loading_warps = Warps;
  abi::TmaTensor raw;

  template <class View>
  static constexpr bool check_view() {
    static_assert(is_shared_view<View>,
                  "a Tma copies to or from a shared view, such as tile.view()");
    static_assert(is_same_v<remove_const_t<typename View::value_type>, remove_const_t<T>>,
                  "a Tma does not convert: the shared tile must have its dtype");
    static_assert(View::rows == Rows && View::cols == Cols && View::row_major &&
                      View::swizzle_bytes == Tile::swizzle_bytes,
                  "the shared view must have the Tma's Rows and Cols, and the layout of its Tile");
    return true;
  }

  VIDRIAL_FN int size(int dim) const { return raw.tensor.shape[dim]; }
  VIDRIAL_FN Global<T, Rank, 16 / sizeof(T)> global() const { return {raw.tensor}; }
  VIDRIAL_FN void prefetch_map() const {
    if constexpr (Arch::has_tma) arch::tma_prefetch_map(raw.map);
  }

  // Call it from a PipelineProducer's push, which sees to `done`.
  template <class View>
  VIDRIAL_FN void load(View to, const int (&corner)[Rank], arch::Barrier& done,
                       Reuse reuse = Reuse::likely) const {
    if constexpr (Arch::has_tma && Warps == 1) {
      for_each_panel(to, corner, [&](uint32_t address, const arch::TmaCoordinates& at) {
        arch::tma_load(address, raw.map, at, done, reuse);
      });
    } else {
      static_assert(check_view<View>());
      bool exists = true;
      unroll<Rank - 2>([&](int dim) { exists &= unsigned(corner[dim]) < size(dim); });
      Copier::load({to.origin}, global(), corner, exists);
    }
  }

  // One thread calls it, to bring a tile into the L2 cache ahead of its load. Only Hopper does so.
  VIDRIAL_FN void prefetch(const int (&corner)[Rank]) const {
    if constexpr (Arch::has_tma) {
      for_each_panel(typename Tile::View{}, corner, [&](uint32_t, const arch::TmaCoordinates& at) {
        arch::tma_prefetch(raw.map, at);
      });
    }
  }

  // Only Hopper has it. Past the tensor's edge it writes nothing, and a negative index traps. The
  // tile's writers must call arch::fence_shared_for_async first, and the tile stays in use until
  // arch::tma_wait_for_store_reads returns.
  template <class View>
  VIDRIAL_FN void store(const int (&corner)[Rank], View from) const {
    static_assert(!cuda::std::is_const_v<T>, "a tensor of const T is an input, and takes no store");
    static_assert(Arch::has_tma || !sizeof(T), "only Hopper stores by TMA: use DirectOutput");
    for_each_panel(from, corner, [&](uint32_t address, const arch::TmaCoordinates& at) {
      arch::tma_store(raw.map, at, address);
    });
    arch::tma_commit_stores();
  }

  // As a store, but it adds to what is there.
  template <class View>
  VIDRIAL_FN void add(const int (&corner)[Rank], View from) const {
    static_assert(is_same_v<T, float> && Arch::has_tma,
                  "only Hopper adds by TMA, and only to an output of float32");
    for_each_panel(from, corner, [&](uint32_t address, const arch::TmaCoordinates& at) {
      arch::tma_reduce_add(raw.map, at, address);
    });
    arch::tma_commit_stores();
  }

 private:
  template <class View, class F>
  static VIDRIAL_FN void for_each_panel(View view, const int (&corner)[Rank], F&& f) {
    static_assert(check_view<View>());
    arch::TmaCoordinates at = {};
    unroll<Rank>([&](int dim) { at[dim] = corner[Rank - 1 - dim]; });
    detail::for_each_panel(view, at, f);
  }
};

}  // namespace vidrial
