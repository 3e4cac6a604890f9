// Tiles in shared memory, laid out as TMA writes them and as the tensor cores read them.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial {

// A tile is stored as panels of whole rows, each row as wide as the swizzle. A tile of fewer than
// eight rows has no use for one, and is plain row-major: a swizzle of 16 bytes moves nothing.
inline constexpr int no_swizzle = 16;
template <class T, int Rows, int Cols>
inline constexpr int swizzle_bytes_for = Rows < 8                      ? no_swizzle
                                         : Cols * sizeof(T) % 128 == 0 ? 128
                                         : Cols * sizeof(T) % 64 == 0  ? 64
                                                                       : 32;

// Rows x Cols elements of a shared tile. Offsets maps (row, col) to elements before the swizzle.
template <class T, int Rows, int Cols, class OffsetLayout, int SwizzleBytes>
struct SharedView {
  using value_type = T;
  using Offsets = OffsetLayout;
  // The hardware swizzles 16-byte pieces of the address itself, so a view needs only its origin.
  using Swizzle = cute::Swizzle<cute::log_2(unsigned(SwizzleBytes / 16)), 4, 3>;
  static constexpr int rows = Rows, cols = Cols, swizzle_bytes = SwizzleBytes;
  static constexpr int panel = SwizzleBytes / sizeof(T);
  static constexpr bool row_major = Offsets{}(0, 1) == 1;

  uint32_t origin;

  static constexpr VIDRIAL_FN int bytes_to(unsigned row, unsigned col) {
    return Offsets{}(row, col) * sizeof(T);
  }
  VIDRIAL_FN uint32_t address(int row, int col) const {
    return Swizzle::apply(origin + bytes_to(row, col));
  }

  // The same, in a view that starts on one of every eight lines. The compiler can then find a
  // thread's part once, for all the stages of a pipeline.
  VIDRIAL_FN uint32_t address_from_eighth_line(int row, int col) const {
    const uint32_t within = origin % SwizzleBytes;
    return origin - within + (Swizzle::apply(uint32_t(bytes_to(row, col))) ^ within);
  }

  // From an address in the first 16 x 16 block, the same element's in the block at (row, col). The
  // swizzle is an exclusive or within a line, so they differ by constants and need few registers.
  static VIDRIAL_FN uint32_t block_from(uint32_t first, int row, int col) {
    const int bytes = bytes_to(row, col), within = bytes % SwizzleBytes;
    return (first ^ within) + (bytes - within);
  }

  // Group number `index` of Count rows.
  template <int Count>
  VIDRIAL_FN auto row_group(int index) const {
    static_assert(Rows % Count == 0 && Count % (row_major ? 8 : panel) == 0,
                  "row_group<N> needs an N that divides the rows and is a multiple of 8, or of the "
                  "swizzle's width in a transposed view");
    arch::check_index("row group", index, Rows / Count);
    return SharedView<T, Count, Cols, Offsets, SwizzleBytes>{origin + bytes_to(index * Count, 0)};
  }

  template <int Count>
  VIDRIAL_FN auto first_cols() const {
    static_assert(Count <= Cols, "first_cols<N> cannot take more columns than the view has");
    return SharedView<T, Rows, Count, Offsets, SwizzleBytes>{origin};
  }

  // Group number `index` of Count columns, which are whole panels or lie within one.
  template <int Count>
  VIDRIAL_FN auto col_group(int index) const {
    static_assert(Cols % Count == 0 &&
                      (row_major ? panel % Count == 0 || Count % panel == 0 : Count % 8 == 0),
                  "col_group<N> needs an N that divides the columns, and that divides the "
                  "swizzle's width or is a multiple of it (of 8 in a transposed view)");
    arch::check_index("column group", index, Cols / Count);
    return SharedView<T, Rows, Count, Offsets, SwizzleBytes>{origin + bytes_to(0, index * Count)};
  }

  // One row of a plain tile, as every row of a matrix.
  template <int Count>
  VIDRIAL_FN auto repeated_row(int row) const {
    static_assert(SwizzleBytes == no_swizzle && row_major,
                  "repeated_row needs a tile of under 8 rows that is not transposed");
    arch::check_index("row", row, Rows);
    using Repeated = Layout<Ints<Count, Cols>, Ints<0, 1>>;
    return SharedView<T, Count, Cols, Repeated, no_swizzle>{origin + bytes_to(row, 0)};
  }

  VIDRIAL_FN auto transposed() const {
    using Swapped = decltype(cute::select<1, 0>(Offsets{}));
    return SharedView<T, Cols, Rows, Swapped, SwizzleBytes>{origin};
  }
};

template <class View>
concept is_shared_view = requires { View::swizzle_bytes, View::row_major; };

template <class T, int Rows, int Cols>
struct SharedTile {
  static_assert(Rows > 0 && (Rows < 8 || Rows % 8 == 0),
                "a shared tile or a Tma must have from 1 to 7 rows, or a multiple of 8");
  static_assert(Cols > 0 && Cols * sizeof(T) % 32 == 0,
                "a row of a shared tile or of a Tma must be a multiple of 32 bytes");
  static constexpr int swizzle_bytes = swizzle_bytes_for<T, Rows, Cols>;
  static constexpr int panel = swizzle_bytes == no_swizzle ? Cols : swizzle_bytes / sizeof(T);
  using Offsets = Layout<Shape<Int<Rows>, Ints<panel, Cols / panel>>,
                         Stride<Int<panel>, Ints<1, Rows * panel>>>;
  using View = SharedView<T, Rows, Cols, Offsets, swizzle_bytes>;

  // The swizzle pattern repeats every eight rows.
  alignas(8 * swizzle_bytes) T data[Rows * Cols];

  VIDRIAL_FN View view() const { return {arch::shared_address(data)}; }
};

}  // namespace vidrial
