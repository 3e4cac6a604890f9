// Printing from a kernel. Only the first block prints. A print is a function call, which
// serialises WGMMA: take it out before you time anything.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial {
namespace detail {

VIDRIAL_FN bool is_printer(int thread) {
  return blockIdx.x + blockIdx.y + blockIdx.z == 0 && threadIdx.x == thread;
}

}  // namespace detail

// One thread's elements, each with its place in the tile.
template <class T, class P>
VIDRIAL_FN void print(const char* name, const Fragment<T, P>& x, int thread = 0) {
  if (!detail::is_printer(thread)) return;
  for_each_element<P>([&](Element e) {
    const Place p = place_of<P>(e);
    printf("%s[%d, %d] = %g\n", name, p.row, p.col, double(float(x[e])));
  });
}

// A whole shared tile, row by row. Its writers must have finished.
template <class T, int Rows, int Cols, class Offsets, int Swizzle>
VIDRIAL_FN void print(const char* name, SharedView<T, Rows, Cols, Offsets, Swizzle> view,
                      int thread = 0) {
  if (!detail::is_printer(thread)) return;
  for (int row = 0; row < Rows; ++row) {
    printf("%s[%d] =", name, row);
    for (int col = 0; col < Cols; ++col) {
      printf(" %g", double(float(*detail::shared_pointer<T>(view, {row, col}))));
    }
    printf("\n");
  }
}

// The shapes and strides of a Fragment or SharedTile type.
template <class T>
VIDRIAL_FN void print_layout(const char* name, int thread = 0) {
  static constexpr detail::Text text = [] {
    detail::Text text;
    detail::write_layout(text, static_cast<const T*>(nullptr));
    return text;
  }();
  if (detail::is_printer(thread)) printf("%s = {%s}\n", name, text.chars);
}

}  // namespace vidrial
