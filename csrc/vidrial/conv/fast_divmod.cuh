// Division by a size that is known only at run time, as a multiplication and a shift.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial::conv {

// For dividends under 2^30. ops/conv/kernels/planning.py finds the multiplier.
struct FastDivmod {
  int divisor, multiplier, shift;

  static VIDRIAL_FN FastDivmod assemble(int divisor, int multiplier, int shift) {
    return {divisor, multiplier, shift};
  }
  VIDRIAL_FN int quotient(int n) const { return __umulhi(4u * n, multiplier) >> shift; }

  // Gives the remainder, and leaves the quotient in `n`.
  VIDRIAL_FN int take_from(int& n) const {
    const int before = n;
    n = quotient(n);
    return before - n * divisor;
  }
};

// A place in a stack of volumes: w, h and d, and which volume.
struct Point {
  int at[3], volume;
};

// The sizes of a volume, from W to D.
struct Extents {
  FastDivmod sizes[3];

  static VIDRIAL_FN Extents assemble(FastDivmod w, FastDivmod h, FastDivmod d) {
    return {{w, h, d}};
  }
  VIDRIAL_FN int count() const { return sizes[0].divisor * sizes[1].divisor * sizes[2].divisor; }

  VIDRIAL_FN Point unravel(int index) const {
    Point point;
    unroll<3>([&](int i) { point.at[i] = sizes[i].take_from(index); });
    return point.volume = index, point;
  }
};

// In elements, within a (N, D, H, W, C) tensor.
VIDRIAL_FN int64_t offset_of(Point point, const abi::Tensor& image) {
  int64_t offset = point.volume * image.stride[0];
  unroll<3>([&](int i) { offset += point.at[i] * image.stride[3 - i]; });
  return offset;
}

}  // namespace vidrial::conv
