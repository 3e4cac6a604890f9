// The variations of the GEMM that only choose among its policies.
#pragma once

#include <vidrial/matmul/fused.cuh>
#include <vidrial/matmul/gemm.cuh>
#include <vidrial/matmul/tf32_wgmma.cuh>

namespace vidrial::matmul {

template <class C>
using MatmulScheduler =
    conditional_t<C::split_by_cluster && C::blocks_per_cluster != 1, ClusterScheduler<C>,
                  SplitKScheduler<C, C::split && !C::split_by_cluster>>;

template <class C, class Plain>
using MaybeFused = conditional_t<C::fused, Fused<C, Plain>, Plain>;

template <class C>
using BatchFor = conditional_t<C::fused_with_live_sizes, BatchWithSomeK, Batch>;

template <class C>
using TilesFor = conditional_t<Arch::has_wgmma && is_same_v<typename C::dtype, float>,
                               Tf32WgmmaTiles<C>, PlainTiles<C>>;

template <class C>
using Matmul = GemmFor<C, TwoMatrices<C, TilesFor<C>>, MaybeFused<C, ByRows<C>>, BatchFor<C>,
                       MatmulScheduler<C>>;

// The long operand is `a`, so that the other is the tensor cores' narrow side.
template <class C>
using Skinny =
    Gemm<C, TwoMatrices<C>, MaybeFused<C, ByElements<C>>, BatchFor<C>, StreamKScheduler<C>, true>;

template <class C>
using GroupedRows =
    conditional_t<C::float_output, FloatRows<C, !C::along_k>, ByRows<C, !C::along_k>>;

template <class C>
using Grouped =
    GemmFor<C, TwoMatrices<C>, conditional_t<C::biased, Biased<C, GroupedRows<C>>, GroupedRows<C>>,
            Groups<C::along_k>>;

}  // namespace vidrial::matmul
