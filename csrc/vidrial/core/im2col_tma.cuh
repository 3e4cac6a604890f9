// TMA's im2col mode, which only Hopper has: a tile's rows are one tap of consecutive windows.
#pragma once

#include <vidrial/core/entry.cuh>

namespace vidrial {

struct Traversal : abi::Traversal {
  static VIDRIAL_FN Traversal assemble(int dims, int lower_w, int lower_h, int lower_d, int upper_w,
                                       int upper_h, int upper_d, int stride_w, int stride_h,
                                       int stride_d) {
    return {{dims,
             {lower_w, lower_h, lower_d},
             {upper_w, upper_h, upper_d},
             {stride_w, stride_h, stride_d}}};
  }
};

namespace detail {

template <class T, int Pixels, int Channels>
struct Im2colMap {
  abi::TmaTensor raw;
};

template <class T, int Pixels, int Channels>
constexpr void write_parameter(Text& text, const Im2colMap<T, Pixels, Channels>*) {
  write_tensor<const T>(text, "im2col", abi::max_rank);
  write_box<SharedTile<T, 8, Channels>>(text, Pixels);
}

}  // namespace detail

// Its arguments are a (N, D, H, W, C) tensor and the integers of a Traversal. With 1, 2 or 3
// dimensions, a corner has 16, 8 or 5 bits with its sign, and a tap's offset as many without. A
// stride is at most 8.
template <class T, int Pixels, int Channels>
struct Im2colTma {
  static_assert(Pixels <= 1024 && Channels == SharedTile<T, 8, Channels>::panel,
                "an Im2colTma moves at most 1024 pixels, of 32, 64 or 128 bytes each");
  using Map = detail::Im2colMap<T, Pixels, Channels>;
  static constexpr int bytes = Pixels * Channels * sizeof(T);
  const Map& map;
  Traversal traversal;

  static VIDRIAL_FN Im2colTma assemble(const Map& map, Traversal traversal) {
    return {map, traversal};
  }
  VIDRIAL_FN void prefetch_map() const { arch::tma_prefetch_map(map.raw.map); }

  // To the panel at a shared address, from the window whose first element is `at`, (c, w, h, d, n).
  // What lies outside the tensor is zero.
  VIDRIAL_FN void load(uint32_t to, const arch::TmaCoordinates& at, const int (&tap)[3],
                       arch::Barrier& done) const {
    arch::tma_load_im2col(to, map.raw.map, traversal.dims, at, tap, done);
  }
};

}  // namespace vidrial
