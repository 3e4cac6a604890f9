// Products of float32 operands on the 16-bit tensor cores. Each operand is a sum of bfloat16 parts,
// largest first: three hold all 24 bits, and two hold 16, which is more than TF32's 11.
#pragma once

#include <cuda/std/array>
#include <cuda/std/utility>
#include <vidrial/core/gemm.cuh>

namespace vidrial {

template <int Parts, class P>
using SplitFragment = cuda::std::array<Fragment<bfloat16, P>, Parts>;

template <int Parts, class P>
VIDRIAL_FN SplitFragment<Parts, P> split(Fragment<float, P> x) {
  SplitFragment<Parts, P> parts;
  // The first is truncated, for rounding up could overflow.
  unroll<P::values / 2>([&](int i) {
    parts[0].words()[i] = __byte_perm(x.words()[2 * i], x.words()[2 * i + 1], 0x7632);
  });
  unroll<Parts - 1>([&](int part) {
    const auto taken = convert<float>(parts[part]);
    for_each_element<P>([&](Element e) { x[e] -= taken[e]; });
    parts[part + 1] = convert<bfloat16>(x);
  });
  return parts;
}

template <int Parts, class View>
struct SplitView {
  View first;
  int stride;  // in bytes

  VIDRIAL_FN View operator[](int part) const { return {first.origin + part * stride}; }
  VIDRIAL_FN auto transposed() const {
    return SplitView<Parts, decltype(first.transposed())>{first.transposed(), stride};
  }
};

template <int Parts, int Rows, int Cols>
struct SplitTile {
  using Part = SharedTile<bfloat16, Rows, Cols>;
  Part parts[Parts];

  VIDRIAL_FN SplitView<Parts, typename Part::View> view() const {
    return {parts[0].view(), sizeof(Part)};
  }
};

// As gemm_add, from six products or three: those of two small parts are below the last bit. The
// tensor cores truncate as they add, so the small products come first.
template <class P, class A, int Parts, class View>
VIDRIAL_FN void gemm_add_split(Fragment<float, P>& c, A& a, SplitView<Parts, View> b, bool keep) {
  if (!Arch::has_wgmma && !keep) fill(c, 0.f);
  [&]<int... I>(cuda::std::integer_sequence<int, I...>) {
    const auto with_part = [&]<int Count>(Int<Count>) {
      const auto of_a = [&](int i) -> auto& { return a[Count - 1 - i]; };
      if constexpr (Arch::has_wgmma) {
        unroll<Count>([&](int i) { gemm_add(c, of_a(i), b[Parts - Count], keep || Count > 1); });
      } else {
        // Products that share b take turns along K, so at full precision the largest goes alone.
        constexpr int together = Count < 2 ? Count : 2;
        gemm_add_each<together>([&](int) -> auto& { return c; }, of_a, b[Parts - Count]);
        if constexpr (Count > together) gemm_add(c, a[0], b[0]);
      }
    };
    (with_part(Int<I + 1>{}), ...);
  }(cuda::std::make_integer_sequence<int, Parts>{});
}

}  // namespace vidrial
