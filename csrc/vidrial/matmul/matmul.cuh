// The variations of the GEMM that only choose among its policies.
#pragma once

#include <vidrial/matmul/gemm.cuh>

namespace vidrial::matmul {

template <class C>
using Matmul = Gemm<C, TwoMatrices<C>, ByRows<C>, Batch, SplitKScheduler<C, C::split>>;

// The long operand is `a`, so that the other is the tensor cores' narrow side.
template <class C>
using Skinny = Gemm<C, TwoMatrices<C>, ByElements<C>, Batch, StreamKScheduler<C>, true>;

template <class C>
using Grouped = Gemm<C, TwoMatrices<C>, ByRows<C, !C::along_k>, Groups<C::along_k>>;

}  // namespace vidrial::matmul
