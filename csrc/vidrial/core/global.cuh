// Tensors in global memory, as kernel parameters.
#pragma once

#include <vidrial/abi.h>

#include <vidrial/core/layout.cuh>

namespace vidrial {

// A matrix from some corner to the tensor's edge. Loads and stores stop at that edge.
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

// A tensor with any sizes and strides; T is const for an input. With Vector > 1 the last dimension
// is contiguous, and made of aligned groups of that many elements: the launcher sees to it.
template <class T, int Rank, int Vector = 1>
struct Global {
  static_assert(1 <= Rank && Rank <= abi::max_rank);
  abi::Tensor raw;

  // False when the argument is None, or empty.
  VIDRIAL_FN explicit operator bool() const { return raw.data != nullptr; }
  VIDRIAL_FN int size(int dim) const { return raw.shape[dim]; }

  // The last two dimensions, at these indices into the others.
  template <class... Index>
    requires(sizeof...(Index) == Rank - 2)
  VIDRIAL_FN GlobalView<T, Vector> matrix(Index... index) const {
    return {at(index...), size(Rank - 2), size(Rank - 1), raw.stride[Rank - 2], last_stride()};
  }

  // The last dimension, as every row of an endless matrix.
  template <class... Index>
    requires(sizeof...(Index) == Rank - 1)
  VIDRIAL_FN GlobalView<T, Vector> row(Index... index) const {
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

}  // namespace vidrial
