// activation(a gate) * (a up). A tile of each weight lies in a half of the GEMM's b, so one product
// finds both, and a thread holds the same elements of each.
#pragma once

#include <vidrial/matmul/gemm.cuh>

namespace vidrial::matmul {

template <class Config>
struct HalfAsWide : Config {
  static constexpr int cols = Config::cols / 2;
};

template <class Config>
struct GateAndUp : PlainTiles<Config> {
  using A = typename GateAndUp::PlainTiles::A;
  using B = typename PlainTiles<HalfAsWide<Config>>::B;
  static_assert(Config::depth <= 64 && Config::cols % 128 == 0, "each half must be whole panels");
  const typename A::Tensor& a;
  const typename B::Tensor& gate;
  const typename B::Tensor& up;

  static VIDRIAL_FN GateAndUp assemble(const typename A::Tensor& a, const typename B::Tensor& gate,
                                       const typename B::Tensor& up) {
    return {{}, a, gate, up};
  }

  VIDRIAL_FN void prefetch_maps() const {
    a.prefetch_map(), gate.prefetch_map(), up.prefetch_map();
  }

  VIDRIAL_FN void prefetch(const Task& task, int k) const {
    B::prefetch(gate, 0, task.corner.col, k), B::prefetch(up, 0, task.corner.col, k);
  }

  VIDRIAL_FN void load(auto& stage, const Task& task, int k, auto& how) const {
    const uint32_t b = stage.b.view().origin;
    A::load(a, stage.a.view(), 0, task.corner.row, k, how, task.of_a);
    B::load(gate, {b}, 0, task.corner.col, k, how, task.of_b);
    B::load(up, {b + gate.bytes}, 0, task.corner.col, k, how, task.of_b);
  }
};

template <class Config>
struct Gated : ByRows<Config> {
  using Plain = ByRows<Config>;
  using Tensor = typename Plain::Writer::Tensor;
  using Function = typename Config::function;
  Plain kept;  // the two products, for the backward
  Function activation;

  static VIDRIAL_FN Gated assemble(const Tensor& out, const Tensor& kept, Function activation) {
    return {{out}, {kept}, activation};
  }

  template <class P>
  VIDRIAL_FN void write(Task task, const Fragment<float, P>& sums, auto& shared,
                        int warpgroup) const {
    constexpr int groups = P::cols / 2 / Plain::group_cols;
    const auto group = [&](int half, int index) {
      return col_group<Plain::group_cols>(sums, half * groups + index);
    };
    this->template write_groups<groups>(task, shared, warpgroup, [&](int index) {
      auto gate = group(0, index), up = group(1, index);
      for_each_element<typename decltype(up)::Partition>(
          [&](Element e) { up[e] *= activation(gate[e]).value; });
      return up;
    });
    unroll<Config::keeps_products ? 2 : 0>([&](int half) {
      task.batch = half;
      kept.template write_groups<groups>(task, shared, warpgroup,
                                         [&](int index) { return group(half, index); });
    });
  }
};

template <class C>
using Dual = GemmFor<HalfAsWide<C>, GateAndUp<C>, Gated<HalfAsWide<C>>, Whole,
                     SplitKScheduler<HalfAsWide<C>, false>, C::warpgroups == 1>;

}  // namespace vidrial::matmul
