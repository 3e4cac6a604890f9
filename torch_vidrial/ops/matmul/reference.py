"""The matrix products in plain PyTorch. They never wait for a size on the GPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.built_in import without_autocast
from torch_vidrial.ops.matmul import derivatives
from torch_vidrial.ops.matmul.derivatives import Sum
from torch_vidrial.ops.matmul.params import (
    DualGradientParams,
    DualParams,
    EpilogueGradientParams,
    FusedDualParams,
    FusedParams,
    GroupedParams,
    Params,
    sums_dtype,
)
from torch_vidrial.tracing.interpreter import Values


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # of the result's gradient and the input


def _gelu(form: str) -> Activation:
    both = F.gelu, torch.ops.aten.gelu_backward
    return Activation(*(functools.partial(f, approximate=form) for f in both))


def _silu_backward(d_out: Tensor, x: Tensor) -> Tensor:
    weight = x.sigmoid()  # PyTorch's own op has no derivative
    return d_out * weight * (1 + x * (1 - weight))


ACTIVATIONS = {
    "silu": Activation(F.silu, _silu_backward),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
}


def _zero_past(x: Tensor, rows: Tensor | None, cols: Tensor | None) -> Tensor:
    if rows is not None:
        x = x.where(torch.arange(x.shape[-2], device=x.device)[:, None] < rows[..., None, None], 0)
    if cols is not None:
        x = x.where(torch.arange(x.shape[-1], device=x.device) < cols[..., None, None], 0)
    return x


def matmul(
    a: Tensor, b: Tensor, m: Tensor | None = None, n: Tensor | None = None, k: Tensor | None = None
) -> Tensor:
    with without_autocast(a.device):
        return _zero_past(_zero_past(a, m, k) @ _zero_past(b, k, n), m, n)


def product(p: Params | FusedParams) -> Any:
    if isinstance(p, Params):
        return matmul(*p)
    wide = sums_dtype(p.a)
    sums = matmul(p.a.to(wide), p.b.to(wide), p.m, p.n, p.k)
    values, live = _epilogue_values(p, sums)
    return [x.to(p.a.dtype) for x in (values.result.where(live, 0), sums)[: 1 + p.keeps_sums]]


def _epilogue_values(
    p: FusedParams | EpilogueGradientParams, sums: Tensor
) -> tuple[Values, Tensor]:
    """And which elements are live."""
    row, col = (torch.arange(size, device=sums.device) for size in sums.shape[-2:])
    row = row % p.matrix_rows if p.matrix_rows else row
    live = _zero_past(torch.ones_like(sums), p.m, p.n) != 0
    return Values(p.traced, (sums, row[:, None], col), live), live


def epilogue_gradients(p: EpilogueGradientParams) -> list[Tensor]:
    d_out, graph = p.d_out.to(sums_dtype(p.d_out)), p.traced.graph
    sums = torch.zeros_like(d_out) if p.sums is None else p.sums.to(d_out.dtype)
    values, live = _epilogue_values(p, sums)

    def terms(derivative: int) -> Tensor:
        return (d_out.where(live, 0) * values[derivative].where(live, 0)).where(live, 0)

    def summed(x: Tensor, by: Sum) -> Tensor:
        if by is Sum.NONE:
            return x
        x, size = (x.mT, derivatives.TILE_ROWS) if by is Sum.ROWS else (x, derivatives.TILE_COLS)
        x = F.pad(x, (0, -x.shape[-1] % size))
        x = x.unflatten(-1, (x.shape[-1] // size, size)).sum(-1)
        return x.mT if by is Sum.ROWS else x

    by = derivatives.of(p.function).summed
    d_sums = [] if graph.derivative is None else [terms(graph.derivative).to(p.d_out.dtype)]
    return d_sums + [summed(terms(partial), by[load]) for load, partial in graph.partials]


def dual_matmul(p: DualParams | FusedDualParams) -> list[Tensor]:
    gate, up = matmul(p.a, p.b_gate), matmul(p.a, p.b_up)
    if p.activation is None:
        out = (Values(p.traced, [gate.to(sums_dtype(gate))]).result * up).to(up.dtype)
    else:
        out = ACTIVATIONS[p.activation].forward(gate) * up
    return [out, torch.stack([gate, up])] if p.for_backward else [out]


def dual_gradients(p: DualGradientParams) -> Tensor:
    gate, up = p.products
    if p.activation is not None:
        activated, pull_back = ACTIVATIONS[p.activation]
        return torch.stack([pull_back(p.d_out * up, gate), p.d_out * activated(gate)])
    wide, derivative = sums_dtype(gate), p.traced.graph.derivative
    values, d_out = Values(p.traced, [gate.to(wide)]), p.d_out.to(wide)
    return torch.stack([d_out * up * values[derivative], d_out * values.result]).to(up.dtype)


def grouped_matmul(p: GroupedParams) -> Tensor:
    a, b, offs, bias, float_output = p
    if bias is None and not float_output:
        return _grouped(a, b, offs, None)
    wide = sums_dtype(a)
    return _grouped(a.to(wide), b.to(wide), offs, bias).to(p.out_dtype)


def _grouped(a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    """Each group takes a whole product, of which a mask keeps its part."""
    if a.dim() == 3:
        return _grouped(b.mT, a.mT, offs, None if bias is None else bias.mT).mT
    if b.dim() == 2:
        return groups_of_the_sum(a, b, offs, bias)
    (rows, _), cols = a.shape, b.shape[-1]
    members, factor = _members(offs, rows, a.dtype)
    out = a.new_zeros((rows, cols))
    for group, (own, weight) in enumerate(zip(members, b, strict=True)):
        out = _biased(matmul(a, weight), bias, group).where(own, out)
    return out * factor


def groups_of_the_sum(a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    """Either operand may have a matrix for each group, as FP8 with each group's scales does."""
    members, factor = _members(offs, a.shape[-1], a.dtype)
    products = [
        _biased(matmul(_own(a, group).where(own.T, 0), _own(b, group).where(own, 0)), bias, group)
        for group, own in enumerate(members)
    ]
    if not products:
        return a.new_zeros((0, a.shape[-2], b.shape[-1]))
    return torch.stack(products) * factor


def _members(offs: Tensor, size: int, dtype: torch.dtype) -> tuple[Iterator[Tensor], Tensor]:
    """A column of flags for each group, and a factor that is NaN if the offsets fall."""
    group_of = (torch.arange(size, device=offs.device)[:, None] >= offs).sum(1, keepdim=True)
    factor = live_sizes.nan_if_falling("offs", offs, size).to(dtype)
    return (group_of == group for group in range(len(offs))), factor


def _own(x: Tensor, group: int) -> Tensor:
    return x if x.dim() == 2 else x[group if len(x) > 1 else 0]


def _biased(product: Tensor, bias: Tensor | None, group: int) -> Tensor:
    return product if bias is None else product + _own(bias, group)
