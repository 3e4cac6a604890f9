// Products of float32 by mma.sync, whose TF32 operands keep 11 of their 24 bits.
#pragma once

#include <vidrial/core/warp_gemm.cuh>

namespace vidrial {

// As in torch.set_float32_matmul_precision: three TF32 products, or one.
enum class Precision { highest, high };

namespace detail {

// The nearest TF32 once the low 13 bits are dropped, as the tensor cores drop them. A finite value
// stays finite.
VIDRIAL_FN uint32_t round_to_tf32(uint32_t bits) {
  return fabsf(__uint_as_float(bits)) < 0x1.ffep127f ? bits + 0x1000 : bits;
}

// Each operand is the sum of a `big` TF32 and a `small` one, but for its last bit.
template <int Count>
struct Tf32Parts {
  uint32_t big[Count], small[Count];

  VIDRIAL_FN void split(const uint32_t* words) {
    unroll<Count>([&](int i) {
      big[i] = round_to_tf32(words[i]);
      small[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(big[i] & ~0x1fffu));
    });
  }
};

// Loads 16 x 8 blocks of a float32 view whose columns are K. Of each eight columns, lane t of a
// quad gets t and t + 4, which suits ldmatrix. Or it gets the Pair 2t and 2t + 1, which is what an
// accumulator holds, and spares a transposed view its bank conflicts.
template <class View, bool IsA, bool Pair>
class Tf32Loader {
 public:
  VIDRIAL_FN explicit Tf32Loader(View view, int first_row = IsA ? first_row_of_warp() : 0)
      : matrices(view, first_row) {
    const int row = first_row + lane_index() / 4, t = lane_index() % 4;
    unroll<2>([&](int i) {
      first[i] = view.address_from_eighth_line(row, Pair ? 2 * t + i : t + 4 * i);
    });
  }

  VIDRIAL_FN void load(uint32_t* words, int row, int col) const {
    if constexpr (View::row_major && !Pair) return matrices.load(words, row, col);
    unroll<2>([&](int half) {
      if (row + 8 * half >= View::rows) return;
      const auto at = [&](int i) {
        return __cvta_shared_to_generic(View::block_from(first[i], row + 8 * half, col));
      };
      float2 two;
      if constexpr (View::row_major) two = *static_cast<const float2*>(at(0));
      else two = {*static_cast<const float*>(at(0)), *static_cast<const float*>(at(1))};
      words[IsA ? half : 2 * half] = __float_as_uint(two.x);
      words[IsA ? half + 2 : 2 * half + 1] = __float_as_uint(two.y);
    });
  }

 private:
  BlockLoader<View, IsA> matrices;
  uint32_t first[2];
};

// c(i) += a(i) b^T for each i under Count. `load_a(words, i, k)` and `load_b(words, n, k)` give
// blocks of 16 x 8.
template <Precision Level, int Count, int N, int K, class C, class A, class B>
VIDRIAL_FN void multiply_tf32(C&& c, A&& load_a, B&& load_b) {
  constexpr int steps = Level == Precision::high ? 1 : cute::gcd(K / 8, Count == 1 ? 4 : 2);
  unroll<K / 8 / steps>([&](int group) {
    uint32_t words[steps][4];
    Tf32Parts<4> a[Count][steps];
    unroll<Count * steps>([&](int j) {
      load_a(words[0], j / steps, 8 * (group * steps + j % steps));
      a[j / steps][j % steps].split(words[0]);
    });
    unroll<N / 8>([&](int n) {
      Tf32Parts<2> b[steps];
      unroll<steps>([&](int step) {
        if (n % 2 == 0) load_b(words[step], 8 * n, 8 * (group * steps + step));
        b[step].split(words[step] + n % 2 * 2);
      });
      unroll<Count>([&](int i) {
        float* const sums = c(i).values + 4 * n;
        if constexpr (Level == Precision::high)
          return arch::mma<float>(sums, a[i][0].big, b[0].big);
        // The tensor cores truncate their sums, so they get short ones, the small terms first.
        float part[4] = {};
        unroll<steps>([&](int step) {
          arch::mma<float>(part, a[i][step].small, b[step].big);
          arch::mma<float>(part, a[i][step].big, b[step].small);
        });
        // The small part of an infinity is NaN. The big parts alone then decide.
        unroll<4>([&](int j) { part[j] = fmaxf(part[j], -0x1p127f); });
        unroll<steps>([&](int step) { arch::mma<float>(part, a[i][step].big, b[step].big); });
        unroll<4>([&](int j) { sums[j] += part[j]; });
      });
    });
  });
}

// For one warpgroup. Each warp takes its 16 rows, and all of b.
template <Precision Level, class P, class A, class B>
VIDRIAL_FN void multiply_tf32(Fragment<float, P>& c, const A& a, B b) {
  constexpr bool pair = !is_shared_view<A> || !B::row_major;
  const Tf32Loader<B, false, pair> of_b(b);
  multiply_tf32<Level, 1, B::rows, B::cols>(
      [&](int) -> auto& { return c; },
      [&](uint32_t* words, int, int k) {
        if constexpr (is_shared_view<A>) Tf32Loader<A, true, pair>(a).load(words, 0, k);
        else
          unroll<4>(
              [&](int i) { words[i] = __float_as_uint(a.values[k / 2 + i % 2 * 2 + i / 2]); });
      },
      [&](uint32_t* words, int n, int k) { of_b.load(words, n, k); });
}

}  // namespace detail
}  // namespace vidrial
