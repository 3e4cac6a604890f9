// The variations of the GEMM for FP8. A config's dtype is the result's.
#pragma once

#include <vidrial/matmul/dual.cuh>
#include <vidrial/matmul/fp8_operands.cuh>
#include <vidrial/matmul/matmul.cuh>

namespace vidrial::matmul {

// TMA takes three times as long over a row past a tensor's edge. So the last tiles move up to end
// on it, and write some rows again, with the same values.
template <class Config, class Scheduler>
struct WithinTheEdge : Scheduler {
  template <class Products, class F>
  static VIDRIAL_FN void for_each(const Products& products, F&& f) {
    Scheduler::for_each(products, [&](Task task) {
      task.corner.row = min(task.corner.row, max(products.rows - Tiles<Config>::block_rows, 0));
      f(task);
    });
  }
};

template <class C>
using Fp8Scheduler =
    conditional_t<C::stream_k, StreamKScheduler<C>,
                  WithinTheEdge<C, conditional_t<C::blocks_per_cluster != 1, ClusterScheduler<C>,
                                                 SplitKScheduler<C, false>>>>;

template <class C>
using Fp8Matmul =
    Gemm<C, TwoFp8Matrices<C>, MaybeFused<C, conditional_t<C::skinny, ByElements<C>, ByRows<C>>>,
         BatchFor<C>, Fp8Scheduler<C>, true>;

template <class C>
using Fp8Dual = Gemm<HalfAsWide<C>, Fp8GateAndUp<C>, Gated<HalfAsWide<C>>, Whole,
                     Fp8Scheduler<HalfAsWide<C>>, true>;

template <class C>
using Fp8Grouped =
    Gemm<C, TwoFp8Matrices<C>,
         conditional_t<C::biased, Biased<C, ByRows<C, !C::along_k>>, ByRows<C, !C::along_k>>,
         Groups<C::along_k>>;

}  // namespace vidrial::matmul
