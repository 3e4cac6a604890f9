"""The backward through a traced epilogue, to the sums and to the tensors that it has captured."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops.matmul import derivatives, reference
from torch_vidrial.ops.matmul.derivatives import COL, ROW, SUM, Sum
from torch_vidrial.ops.matmul.kernels import epilogue_gradients
from torch_vidrial.ops.matmul.params import EpilogueGradientParams, sums_dtype
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role
from torch_vidrial.tracing import Graph
from torch_vidrial.tracing.interpreter import Values

op: Op[EpilogueGradientParams] = Op(
    "vidrial::_epilogue_gradients",
    EpilogueGradientParams,
    returns=list[Tensor],
    results={"terms": Role("b--")},
    fake=epilogue_gradients.new_results,
    reference=reference.epilogue_gradients,
    kernels=[epilogue_gradients.of_sums],
    repeatable=True,
)


def wanted_loads(graph: Graph, wanted: Sequence[str]) -> dict[int, str]:
    """With the names of their tensors."""
    names = {load: f"captured[{graph.nodes[load].number}]" for load, _ in graph.partials}
    lacking = {name for name in wanted if name.startswith("captured")} - set(names.values())
    if graph.derivative is None or lacking:
        raise RuntimeError(
            "an epilogue or an activation was traced without a gradient that is now needed: "
            "trace it with gradients enabled, and with tensors that require them"
        )
    return {load: name for load, name in names.items() if name in wanted}


@functools.lru_cache(1024)
def _with_only(graph: Graph, derivative: int | None, partials: tuple[tuple[int, int], ...]) -> str:
    return dataclasses.replace(graph, derivative=derivative, partials=partials).text()


def gradients(
    p: EpilogueGradientParams, wanted: Sequence[str], of_sums: bool
) -> tuple[Any, dict[str, Tensor]]:
    """That of the sums, if `of_sums`, and those of the wanted captured tensors."""
    graph = p.traced.graph
    names, summed = wanted_loads(graph, wanted), derivatives.of(p.function).summed
    partials = {load: node for load, node in graph.partials if load in names}
    dtypes = {name: p.captured[graph.nodes[load].number].dtype for load, name in names.items()}

    def is_one(node: Any) -> bool:
        return bool(graph.nodes[node] == derivatives.ONE) and p.m is None and p.n is None

    derivative = graph.derivative if of_sums and not is_one(graph.derivative) else None

    def needs_kernel(load: int, node: int) -> bool:
        """A residual's terms are usually the gradient of the output, or that of the sums."""
        as_sums = node == derivative and dtypes[names[load]] == p.d_out.dtype
        return summed[load] is not Sum.NONE or not (is_one(node) or as_sums)

    pending, results = {x: node for x, node in partials.items() if needs_kernel(x, node)}, []
    if pending or derivative is not None:
        function = _with_only(graph, derivative, tuple(pending.items()))
        results = list(op.dispatch(p._replace(function=function)))
    d_sums = p.d_out if derivative is None else results.pop(0)

    terms, totals = dict(zip(pending, results, strict=True)), dict[str, Tensor]()
    for load, node in partials.items():
        own = _scattered(p, load, terms.get(load, p.d_out if is_one(node) else d_sums))
        totals[names[load]] = totals[names[load]] + own if names[load] in totals else own
    return d_sums, {name: x.to(dtypes[name]) for name, x in totals.items()}


def _scattered(p: EpilogueGradientParams, load: int, terms: Tensor) -> Tensor:
    """The terms of one load, as a gradient of its tensor."""
    graph, rows = p.traced.graph, p.matrix_rows or p.d_out.shape[-2]
    tensor, summed = p.captured[graph.nodes[load].number], derivatives.of(p.function).summed[load]
    if terms.numel() == 0:
        return torch.zeros_like(tensor)
    terms = terms.sum(-1, keepdim=True) if summed is Sum.COLS else terms
    terms = terms.reshape(-1, 1 if summed is Sum.ROWS else rows, terms.shape[-1])
    if SUM not in graph.dependencies[load] and terms.shape[0] != 1:
        terms = terms.sum(0, keepdim=True, dtype=sums_dtype(terms))

    inputs = derivatives.direct_inputs(graph, load)
    if inputs is None:
        return _by_computed_indices(p, load, terms.to(sums_dtype(terms)), tensor)
    if not inputs:
        return terms.sum()
    own = terms.flatten() if len(inputs) == 1 else terms[0] if inputs == [ROW, COL] else terms[0].T
    unread = [size - read for size, read in zip(tensor.shape, own.shape, strict=True)]
    return F.pad(own, [x for n in unread[::-1] for x in (0, n)]) if any(unread) else own


def _by_computed_indices(
    p: EpilogueGradientParams, load: int, terms: Tensor, tensor: Tensor
) -> Tensor:
    sums = terms  # which give only their dtype, unless an index depends on the sums
    if p.sums is not None and SUM in p.traced.graph.dependencies[load]:
        sums = p.sums.reshape(terms.shape).to(terms.dtype)
    row, col = (torch.arange(size, device=terms.device) for size in terms.shape[1:])
    offsets, inside = Values(p.traced, (sums, row[:, None], col)).offsets(load)
    offsets, terms = offsets.expand_as(terms).flatten(), terms.where(inside, 0).flatten()
    return terms.new_zeros(tensor.numel()).index_add(0, offsets, terms).view(tensor.shape)
