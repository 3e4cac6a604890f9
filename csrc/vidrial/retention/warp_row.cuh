// One token in float32, spread over a warp, for the kernels that need no tensor cores.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::retention {

template <int Size>
struct WarpRow {
  static constexpr int count = Size / warp_threads;
  float values[count] = {};

  static VIDRIAL_FN int column(int i) { return i * warp_threads + lane_index(); }

  template <class View>
  static VIDRIAL_FN WarpRow of(View matrix, int row) {
    WarpRow x;
    unroll<count>([&](int i) { x.values[i] = float(matrix[{row, column(i)}]); });
    return x;
  }

  template <class T>
  VIDRIAL_FN void store(GlobalView<T, 1> matrix, int row) const {
    unroll<count>([&](int i) { matrix[{row, column(i)}] = T(values[i]); });
  }

  // Every lane gets the same bits.
  VIDRIAL_FN float dot(const WarpRow& other) const {
    float sum = 0;
    unroll<count>([&](int i) { sum += values[i] * other.values[i]; });
    return sum_lanes(sum);
  }

  VIDRIAL_FN void scale(float factor) {
    for (float& x : values) x *= factor;
  }

  VIDRIAL_FN void add(const WarpRow& other, float factor = 1) {
    unroll<count>([&](int i) { values[i] += factor * other.values[i]; });
  }
};

}  // namespace vidrial::retention
