"""The private ops that carry a traced epilogue or activation, and their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_vidrial.ops.matmul import epilogue_backward, op, params, reference
from torch_vidrial.ops.matmul.kernels import dual, product, skinny
from torch_vidrial.ops.matmul.params import EpilogueGradientParams, FusedDualParams, FusedParams
from torch_vidrial.runtime.gradient import Tensors
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role


def _backward(p: FusedParams, results: Tensors, d_results: Tensors, wanted: Sequence[str]) -> Any:
    (d_out, d_kept), (sums,) = (*d_results, None)[:2], results or [None]
    d_sums, found = None, dict.fromkeys(wanted)
    if d_out is not None:
        given = EpilogueGradientParams(d_out, sums, p.m, p.n, *p.traced, p.matrix_rows)
        d_sums, of_captured = epilogue_backward.gradients(
            given, wanted, "a" in wanted or "b" in wanted
        )
        found |= of_captured
    if d_kept is not None:  # in a second derivative
        d_sums = d_kept if d_sums is None else d_sums + d_kept
    return found | op.product_backward(p, (), (d_sums,), wanted)


matmul: Op[FusedParams] = Op(
    "vidrial::_fused_matmul",
    FusedParams,
    returns=list[Tensor],
    results={"out": Role("b--", grad=True), "sums": Role("b--", grad=True)},
    check=params.check_fused,
    fake=product.new_result,
    reference=reference.product,
    kernels=[skinny.if_preferred, product.product],
    gradient=dataclasses.replace(
        op.DUAL_GRADIENT,
        backward=_backward,
        save=lambda p, results, wanted: (op.save_operands(p, results, wanted)[0], results[1:]),
    ),
    flops=lambda p: 2 * p.a.numel() * p.b.shape[-1],
    repeatable=True,
)


def _dual_backward(
    p: FusedDualParams, results: Tensors, d_results: Tensors, wanted: Sequence[str]
) -> Any:
    found, graph = dict.fromkeys(wanted), p.traced.graph
    if epilogue_backward.wanted_loads(graph, wanted) and d_results[0] is not None:
        (gate, up), as_epilogue = results[0], dataclasses.replace(graph, inputs="fii").text()
        traced = p.traced._replace(text=as_epilogue)
        given = EpilogueGradientParams(d_results[0] * up, gate, None, None, *traced)
        found |= epilogue_backward.gradients(given, wanted, False)[1]
    return found | op.dual_backward(p, results, d_results, wanted)


dual_matmul: Op[FusedDualParams] = Op(
    "vidrial::_fused_dual_matmul",
    FusedDualParams,
    returns=list[Tensor],
    results=op.dual_matmul.results,
    check=params.check_fused_dual,
    fake=dual.new_results,
    reference=reference.dual_matmul,
    kernels=[dual.dual],
    gradient=dataclasses.replace(op.DUAL_GRADIENT, backward=_dual_backward),
    flops=lambda p: 4 * p.a.numel() * p.b_gate.shape[-1],
    repeatable=True,
)
