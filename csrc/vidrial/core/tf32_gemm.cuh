// Products of float32 by mma.sync, whose TF32 operands keep 11 of their 24 bits.
#pragma once

#include <vidrial/core/warp_gemm.cuh>

namespace vidrial {

// As in torch.set_float32_matmul_precision: three TF32 products, or one.
enum class Precision { highest, high };

namespace detail {

// Adds half a unit, so that dropping the low 13 bits, as the tensor cores do, rounds to the nearest
// TF32. An integer add would overflow the largest floats, and turn the GPU's NaN into zero.
VIDRIAL_FN uint32_t round_to_tf32(uint32_t bits) {
  const float power_of_two = __uint_as_float(bits & 0xff800000);
  return __float_as_uint(__fmaf_rz(power_of_two, 0x1p-11f, __uint_as_float(bits)));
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
  VIDRIAL_FN explicit Tf32Loader(View view) : matrices(view) {
    const int row = (IsA ? first_row_of_warp() : 0) + lane_index() / 4, t = lane_index() % 4;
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

// The tensor cores truncate their sums, so they get a short one, with its small terms first.
template <int Steps>
VIDRIAL_FN void add_three_products(float* sums, const Tf32Parts<4>* a, const Tf32Parts<2>* b) {
  float part[4] = {};
  unroll<Steps>([&](int i) {
    arch::mma<float>(part, a[i].small, b[i].big), arch::mma<float>(part, a[i].big, b[i].small);
  });
  // The small part of an infinity is NaN. The big parts alone then decide.
  unroll<4>([&](int i) { part[i] = fmaxf(part[i], -0x1p127f); });
  unroll<Steps>([&](int i) { arch::mma<float>(part, a[i].big, b[i].big); });
  unroll<4>([&](int i) { sums[i] += part[i]; });
}

// c += a b^T. Each warp of a warpgroup takes its 16 rows, and all of b.
template <Precision Level, class P, class A, class B>
VIDRIAL_FN void multiply_tf32(Fragment<float, P>& c, const A& a, B b) {
  constexpr bool pair = !is_shared_view<A> || !B::row_major, is_high = Level == Precision::high;
  constexpr int steps = is_high ? 1 : cute::gcd(B::cols / 8, 4);
  const Tf32Loader<B, false, pair> of_b(b);
  const auto add_steps = [&](int k) {
    uint32_t words[steps][4];
    Tf32Parts<4> left[steps];
    unroll<steps>([&](int step) {
      if constexpr (is_shared_view<A>) {
        Tf32Loader<A, true, pair>(a).load(words[step], 0, k + 8 * step);
      } else {
        const float* four = a.values + k / 2 + 4 * step;
        unroll<4>([&](int i) { words[step][i] = __float_as_uint(four[i % 2 * 2 + i / 2]); });
      }
      left[step].split(words[step]);
    });
    unroll<B::rows / 8>([&](int n) {
      Tf32Parts<2> right[steps];
      unroll<steps>([&](int step) {
        if (n % 2 == 0) of_b.load(words[step], 8 * n, k + 8 * step);
        right[step].split(words[step] + n % 2 * 2);
      });
      if constexpr (is_high) arch::mma<float>(c.values + 4 * n, left[0].big, right[0].big);
      else add_three_products<steps>(c.values + 4 * n, left, right);
    });
  };
  if constexpr (is_shared_view<A> && !is_high) {
#pragma unroll 1  // or ptxas starts so many at once that it spills
    for (int k = 0; k < B::cols; k += 8 * steps) add_steps(k);
  } else {
    unroll<B::cols / 8 / steps>([&](int i) { add_steps(8 * steps * i); });
  }
}

}  // namespace detail
}  // namespace vidrial
