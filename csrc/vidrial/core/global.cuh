// Tensors in global memory, as kernel parameters.
#pragma once

#include <vidrial/abi.h>

#include <vidrial/core/layout.cuh>

namespace vidrial {

// A matrix from some corner to the tensor's edge. Loads and stores stop at that edge, and the
// corner may lie past it. Like a pointer, it knows nothing of what lies before: see Tma for such
// tiles.
template <class T, int Vector>
struct GlobalView {
  T* origin;
  int rows, cols;
  int64_t row_stride, col_stride;

  VIDRIAL_FN bool contains(Place p) const { return p.row < rows && p.col < cols; }
  VIDRIAL_FN T& operator[](Place p) const {
    return origin[p.row * row_stride + p.col * col_stride];
  }
  VIDRIAL_FN GlobalView from(int row, int col = 0) const {
    return {&(*this)[{row, col}], rows - row, cols - col, row_stride, col_stride};
  }
  VIDRIAL_FN GlobalView<T, 1> transposed() const {
    return {origin, cols, rows, col_stride, row_stride};
  }
};

template <class T, int Vector>
VIDRIAL_FN GlobalView<T, Vector> rows_of(GlobalView<T, Vector> view, Range rows) {
  return view.rows = rows.end, view.from(rows.begin);
}

// The rows of `fold` matrices, interleaved: all their first rows, then all their second rows, ...
template <class T, int Vector>
struct FoldedView {
  GlobalView<T, Vector> first_matrix;
  int64_t matrix_stride;
  int fold, skipped_rows = 0;

  VIDRIAL_FN bool contains(Place p) const {
    return skipped_rows + p.row < first_matrix.rows * fold && p.col < first_matrix.cols;
  }
  VIDRIAL_FN T& operator[](Place p) const {
    const auto [matrix, row] = unravel(skipped_rows + p.row, fold);
    return (&first_matrix[{row, p.col}])[matrix * matrix_stride];
  }
  VIDRIAL_FN FoldedView from(int row, int col = 0) const {
    return {first_matrix.from(0, col), matrix_stride, fold, skipped_rows + row};
  }
};

// A tensor with any sizes and strides; T is const for an input. With Vector > 1 the last dimension
// is contiguous, and made of aligned groups of that many elements: the launcher sees to it.
template <class T, int Rank, int Vector = 1>
struct Global {
  static_assert(1 <= Rank && Rank <= abi::max_rank, "a Global has from 1 to 5 dimensions");
  abi::Tensor raw;

  // False when the argument is None, or empty.
  VIDRIAL_FN explicit operator bool() const { return raw.data != nullptr; }
  VIDRIAL_FN int size(int dim) const { return raw.shape[dim]; }

  // The last two dimensions, at these indices into the others, which must be in range.
  template <class... Index>
  VIDRIAL_FN GlobalView<T, Vector> matrix(Index... index) const {
    static_assert(int(sizeof...(Index)) == Rank - 2,
                  "matrix takes one index for each dimension but the last two, and a vector has "
                  "only row() and column()");
    return {at(index...), size(Rank - 2), size(Rank - 1), raw.stride[Rank - 2], last_stride()};
  }

  // The matrix that starts at `corner`.
  VIDRIAL_FN GlobalView<T, Vector> matrix_at(const int (&corner)[Rank]) const {
    GlobalView<T, Vector> view{at(), size(Rank - 2), size(Rank - 1), raw.stride[Rank - 2],
                               last_stride()};
    unroll<Rank - 2>([&](int dim) { view.origin += corner[dim] * raw.stride[dim]; });
    return view.from(corner[Rank - 2], corner[Rank - 1]);
  }

  // Of a (batch, head, row, column) tensor, the first `rows` rows of some heads. With three
  // dimensions there is one column.
  VIDRIAL_FN FoldedView<T, Vector> folded(int batch, Range heads, int rows) const {
    static_assert(Rank == 3 || Rank == 4, "folded needs a Global of 3 or 4 dimensions");
    const int cols = Rank == 4 ? size(Rank - 1) : 1;
    return {{at(batch, heads.begin), rows, cols, raw.stride[2], last_stride()},
            raw.stride[1],
            heads.size()};
  }

  // The last dimension, as every row of an endless matrix.
  template <class... Index>
  VIDRIAL_FN GlobalView<T, Vector> row(Index... index) const {
    static_assert(sizeof...(Index) == Rank - 1,
                  "row and column take one index for each dimension but the last");
    return {at(index...), cuda::std::numeric_limits<int>::max(), size(Rank - 1), 0, last_stride()};
  }

  // The last dimension, as every column of an endless matrix.
  template <class... Index>
  VIDRIAL_FN GlobalView<T, 1> column(Index... index) const {
    return row(index...).transposed();
  }

 private:
  VIDRIAL_FN int64_t last_stride() const { return Vector > 1 ? 1 : raw.stride[Rank - 1]; }

  template <class... Index>
  VIDRIAL_FN T* at(Index... index) const {
    T* pointer = static_cast<T*>(raw.data);
    [[maybe_unused]] int dim = 0;
    ((pointer += index * raw.stride[dim++]), ...);
    return pointer;
  }
};

// `rows` cuts the last dimension but one.
template <class T, int Rank, int Vector>
VIDRIAL_FN Global<T, Rank, Vector> rows_of(Global<T, Rank, Vector> tensor, Range rows) {
  tensor.raw.data =
      static_cast<remove_const_t<T>*>(tensor.raw.data) + rows.begin * tensor.raw.stride[Rank - 2];
  tensor.raw.shape[Rank - 2] = rows.size();
  return tensor;
}

// An input of int32 or of int64, whichever it is, so that the two need no kernel each.
template <int Rank>
struct Integers {
  abi::Tensor raw;

  // None holds `otherwise` everywhere. With no branch, several of these loads can overlap.
  template <class... Index>
  VIDRIAL_FN int64_t at(int otherwise, Index... index) const {
    static_assert(sizeof...(Index) == Rank,
                  "at takes the value of None, and then one index for each dimension");
    int64_t offset = 0;
    int dim = 0;
    ((offset += index * raw.stride[dim++]), ...);
    const int* words = static_cast<const int*>(raw.data) + offset * (raw.item_bytes >> 2);
    const int low = raw.data ? words[0] : otherwise;
    const int high = raw.item_bytes == 8 ? words[1] : low >> 31;
    return int64_t(high) << 32 | uint32_t(low);
  }

  // From 0 to `capacity`, which is also the size of None. One element serves every index.
  VIDRIAL_FN int live_size(int index, int capacity) const {
    static_assert(Rank == 1, "live_size needs Integers of one dimension");
    const int64_t size = at(capacity, index);
    return size < 0 ? 0 : size > capacity ? capacity : int(size);
  }

  // Whether one of the first `count` live sizes is below the one before, as no offset may be. Every
  // lane of a warp must call it.
  VIDRIAL_FN bool falls(int count, int capacity) const {
    bool found = false;
#pragma unroll 1
    for (int i = lane_index() + 1; i < count; i += warp_threads) {
      found |= live_size(i, capacity) < live_size(i - 1, capacity);
    }
    return any_lane(found);
  }
};

}  // namespace vidrial
