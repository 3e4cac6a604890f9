// The part of CuTe that the core uses: layouts and swizzles. Its MMA and copy atoms stay out,
// because they would quadruple the time to compile a kernel.
#pragma once

#include <cuda/std/array>
#include <cute/layout.hpp>
#include <cute/swizzle.hpp>
#include <vidrial/arch/bits.cuh>

namespace vidrial {

using cuda::std::conditional_t;
using cuda::std::is_same_v;
using cuda::std::remove_const_t;
using cute::Int;
using cute::Layout;
using cute::Shape;
using cute::Stride;

template <int... Values>
using Ints = cute::tuple<Int<Values>...>;

constexpr VIDRIAL_FN int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr VIDRIAL_FN int round_up(int a, int b) { return ceil_div(a, b) * b; }

// The coordinates of an index, the fastest first. The last one needs no size.
template <class... Size>
VIDRIAL_FN cuda::std::array<int, sizeof...(Size) + 1> unravel(unsigned index, Size... sizes) {
  const auto take = [&](unsigned size) {
    const int coordinate = index % size;
    return index /= size, coordinate;
  };
  return {take(sizes)..., int(index)};
}

// Stands for a member that a config does not need.
struct Absent {};

// A position in a tile.
struct Place {
  int row, col;
};

struct Range {
  int begin, end;

  constexpr VIDRIAL_FN int size() const { return end - begin; }
};

// The range of all a tensor's rows, as a type of its own, so that cutting to it costs nothing.
struct AllRows {
  static constexpr int begin = 0;
  int count;

  constexpr VIDRIAL_FN int size() const { return count; }
};

template <class Tensor>
VIDRIAL_FN const Tensor& rows_of(const Tensor& tensor, AllRows) {
  return tensor;
}

// Calls f(0), ..., f(Count - 1), unrolled, so that arrays indexed by it stay in registers.
template <int Count, class F>
VIDRIAL_FN void unroll(F&& f) {
#pragma unroll
  for (int i = 0; i < Count; ++i) f(i);
}

}  // namespace vidrial
