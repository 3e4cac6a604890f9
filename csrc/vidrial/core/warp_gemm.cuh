// Matrix products by mma.sync. Each warp of a warpgroup takes its 16 rows, and all of b.
#pragma once

#include <vidrial/core/fragment.cuh>
#include <vidrial/core/shared_tile.cuh>

namespace vidrial::detail {

// By two float16 products for e4m3, which are exact and which every GPU has. They take K in another
// order, which is the same for a and b.
template <class T>
VIDRIAL_FN void multiply_block(float* d, const uint32_t* a, const uint32_t* b) {
  if constexpr (is_fp8<T>) {
    unroll<2>([&](int half) {
      uint32_t left[4], right[2];
      unroll<4>([&](int i) { left[i] = arch::widen_e4m3(a[2 * half + i % 2], i / 2); });
      unroll<2>([&](int i) { right[i] = arch::widen_e4m3(b[half], i); });
      arch::mma<float16>(d, left, right);
    });
  } else {
    arch::mma<T>(d, a, b);
  }
}

VIDRIAL_FN int first_row_of_warp() { return threadIdx.x % warpgroup_threads / warp_threads * 16; }

// Loads blocks of 16 rows by 32 bytes of a view whose columns are K, in the register order of mma's
// a or b. Only one of 16-bit values may be transposed.
template <class View, bool IsA>
class BlockLoader {
 public:
  VIDRIAL_FN explicit BlockLoader(View view) : BlockLoader(view, IsA ? first_row_of_warp() : 0) {}

  // Its blocks count from `first_row`, which must be a multiple of those that it loads in a panel.
  VIDRIAL_FN BlockLoader(View view, int first_row) {
    const int lane = lane_index(), line = lane % 8, second = lane & 8, third = lane >> 1 & 8;
    constexpr int piece = 16 / sizeof(typename View::value_type);
    const int row = first_row + (IsA ? second : third), eight = IsA ? third : second;
    // As eight * piece / 8, with which ptxas spills more.
    const int col = piece > 8 ? 2 * eight : eight / cute::max(8 / piece, 1);
    first = View::row_major ? view.address_from_eighth_line(row + line, col)
                            : view.address_from_eighth_line(row, col + line);
  }

  VIDRIAL_FN void load(uint32_t* words, int row, int col) const {
    const uint32_t at = origin + View::block_from(first, row, col);
    if (row + 16 > View::rows) arch::load_two_matrices<!View::row_major>(words, at);
    else if constexpr (View::row_major) arch::load_matrices(words, at);
    else arch::load_matrices_transposed(words, at);
  }

 protected:
  uint32_t first, origin = 0;
};

template <class T, class P>
VIDRIAL_FN void load_a(uint32_t* words, const Fragment<T, P>& a, int k) {
  unroll<4>([&](int i) { words[i] = a.words()[k * sizeof(T) / 8 + i]; });
}

template <class T, int Rows, int Cols, class Offsets, int Swizzle>
VIDRIAL_FN void load_a(uint32_t* words, SharedView<T, Rows, Cols, Offsets, Swizzle> a, int k) {
  BlockLoader<decltype(a), true>(a).load(words, 0, k);
}

template <class View>
VIDRIAL_FN void load_a(uint32_t* words, BlockLoader<View, true> a, int k) {
  a.load(words, 0, k);
}

// c(i) += a(i) b^T for each i under Count. Loading b is what limits a product, and they share it.
template <int Count, class C, class A, class T, int N, int K, class Offsets, int Swizzle>
VIDRIAL_FN void multiply_by_warps(
    C&& c, A&& a, BlockLoader<SharedView<T, N, K, Offsets, Swizzle>, false> blocks) {
  constexpr int depth = Arch::mma_depth<T>;
  unroll<K / depth>([&](int step) {
    uint32_t left[Count][4], right[4];
    unroll<Count>([&](int i) { load_a(left[i], a(i), depth * step); });
    unroll<N / 8>([&](int n) {
      if (n % 2 == 0) blocks.load(right, 8 * n, depth * step);
      unroll<Count>(
          [&](int i) { multiply_block<T>(c(i).values + 4 * n, left[i], right + n % 2 * 2); });
    });
  });
}

template <int Count, class C, class A, class T, int N, int K, class Offsets, int Swizzle>
VIDRIAL_FN void multiply_by_warps(C&& c, A&& a, SharedView<T, N, K, Offsets, Swizzle> b) {
  multiply_by_warps<Count>(c, a, BlockLoader<decltype(b), false>(b));
}

}  // namespace vidrial::detail

namespace vidrial {

// Each lane's ldmatrix offset, found once ahead of a loop. But for the shuffle, the compiler would
// derive it anew for every product.
template <class View, bool IsA>
struct OperandOffsets : detail::BlockLoader<View, IsA> {
  VIDRIAL_FN OperandOffsets() : detail::BlockLoader<View, IsA>(View{0}) {
    this->first = __shfl_sync(~0u, this->first, lane_index());
  }

  // An operand for gemm_add_each. The view must start where its tile does.
  VIDRIAL_FN detail::BlockLoader<View, IsA> in(View tile) const {
    OperandOffsets loader = *this;
    return loader.origin = tile.origin, loader;
  }
};

}  // namespace vidrial
