// The variations of the GEMM that only choose among its policies.
#pragma once

#include <vidrial/matmul/gemm.cuh>

namespace vidrial::matmul {

template <class C>
using Matmul = Gemm<C, TwoMatrices<C>, ByRows<C>, Batch, InTurns<C, C::split>>;

// The long operand is `a`, and is read once. The other is the tensor cores' narrow side.
template <class C>
using Skinny =
    Gemm<C, TwoMatrices<C, Reuse::never>, ByElements<C>, Batch, EndToEnd<C>, C::early_steps>;

template <class C>
using Grouped = Gemm<C, TwoMatrices<C>, ByRows<C, !C::along_k>, Groups<C::along_k>>;

}  // namespace vidrial::matmul
