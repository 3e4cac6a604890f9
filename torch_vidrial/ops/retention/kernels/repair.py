"""Rows that another document's NaN or inf has spoiled, csrc/vidrial/retention/repair.cuh."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention.kernels import (
    cases,
    chunks,
    configs,
    gates,
    intra_chunk,
    intra_chunk_formulas,
)
from torch_vidrial.ops.retention.kernels.centers import chunks_of_rows
from torch_vidrial.ops.retention.kernels.chunks import Side

_BLOCK_ROWS = 1024


def _documents(log_g: Tensor, deg: int, heads: int) -> Tensor:
    return gates.is_closed(log_g, deg).cumsum(2).repeat_interleave(heads // log_g.shape[1], 1)


def _has_inter_chunk_part(documents: Tensor, side: Side) -> Tensor:
    """Whether no gate is closed in the intra-chunk part of each row of the span."""
    chunk, before = chunks_of_rows(side, documents.device), F.pad(documents, (1, 0))
    if side.keys:
        edges = ((chunk + 1) * side.size).clamp_max(side.length)
    else:
        edges = (chunk * side.size - chunks.LAG).clamp_min(0)
    return documents[..., side.span.start : side.span.stop] == before[..., edges]


def _replace(rows: Tensor, old: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> None:
    for to, x in zip(old, new, strict=True):
        if to.numel():
            to.copy_(x.where(rows if x.dim() == 3 else rows[..., None], to))


def _forward_formula(
    q: Tensor, k: Tensor, v: Tensor, numerators: Tensor | None, denominators: Tensor | None,
    centers: Tensor | None, out: Tensor, remainders: Tensor, shifts: Tensor, log_g: Tensor,
    within: Tensor, bases: Tensor, deg: int, side: Side,
) -> None:  # fmt: skip
    spoiled, documents = shifts.isnan(), _documents(log_g, deg, q.shape[1])
    if not spoiled.any():
        return
    if denominators is not None:
        denominators = denominators.where(_has_inter_chunk_part(documents, side), 0)
    tensors = q, k, v, numerators, denominators, centers, within, bases
    found = intra_chunk_formulas.forward(*tensors, deg, True, side, documents=documents)
    _replace(spoiled, (out, remainders, shifts), found)


def _backward_formula(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Tensor, inter_heads: Tensor | None,
    inter_values: Tensor | None, inter_flows: Tensor | None, d_heads: Tensor, d_values: Tensor,
    flows: Tensor, log_g: Tensor, within: Tensor, bases: Tensor, deg: int, side: Side,
) -> None:  # fmt: skip
    spoiled, inter = ~flows.isfinite(), [inter_heads, inter_values]
    if inter_flows is not None:
        in_span = spoiled[..., side.span.start : side.span.stop]
        in_span |= ~inter_flows.isfinite()
        kept = _has_inter_chunk_part(_documents(log_g, deg, flows.shape[1]), side)
        inter_flows.masked_fill_(in_span & ~kept, 0)
        inter = [x if x is None else x.where(kept[..., None], 0) for x in inter]
    if not spoiled.any():
        return
    tensors = q, k, v, d_out, statistics, inter[0], inter[1], within, bases
    found = intra_chunk_formulas.backward(
        *tensors, deg, side, documents=_documents(log_g, deg, q.shape[1])
    )
    _replace(spoiled, (d_heads, d_values, flows), found)


def _results(problem: cases.Problem, heads: int) -> Tensor:
    """A number for each row, which marks every third as spoiled."""
    x = problem.random(problem.batch, heads, problem.side.length, dtype=torch.float32)
    x[..., ::3] = math.nan
    return x


def _forward_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    out, shifts = problem.tokens(problem.heads, values=True), _results(problem, problem.heads)
    tensors = (
        *intra_chunk.forward_inputs(problem)[:6],
        out,
        out.bfloat16() / 512,
        shifts,
        problem.log_g(),
    )
    return *tensors, *problem.gates(), problem.deg, problem.side


def _backward_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    heads, side = problem.own_heads, problem.side
    inter_flows = problem.spanned(dtype=torch.float32) if side.span else None
    d_values = problem.tokens(heads, values=True)[:, :, : side.length * side.keys]
    results = problem.tokens(heads) / 8, d_values / 8, _results(problem, heads)
    tensors = *intra_chunk.backward_inputs(problem)[:7], inter_flows, *results, problem.log_g()
    return *tensors, *problem.gates(), problem.deg, side


def _blocks(rows: Tensor) -> int:
    return rows.shape[0] * rows.shape[1] * chunks.tiles(rows.shape[2], _BLOCK_ROWS)


@configs.define(
    "_retention_repair_forward", "repair", "RepairForward", mutates=("out", "remainders", "shifts"),
    reference=_forward_formula, example=cases.example_of(_forward_inputs), scaled_by=("v",),
)  # fmt: skip
def forward(
    q: Tensor, k: Tensor, v: Tensor, numerators: Tensor | None, denominators: Tensor | None,
    centers: Tensor | None, out: Tensor, remainders: Tensor, shifts: Tensor, log_g: Tensor,
    within: Tensor, bases: Tensor, deg: int,
    side: Side,
) -> Call[None]:  # fmt: skip
    """Follows `intra_chunk.forward`, and takes its inputs and its results."""
    tensors = q, k, v, numerators, denominators, centers, out, remainders, shifts, log_g
    arguments = *tensors, gates.unit(deg), within, bases, *side
    spec = intra_chunk.Spec(q.dtype, q.shape[3], v.shape[3], deg)
    return Call(None, spec, arguments, lambda tuning, gpu: _blocks(shifts))


@configs.define(
    "_retention_repair_backward", "repair", "RepairBackward",
    mutates=("inter_flows", "d_heads", "d_values", "flows"), reference=_backward_formula,
    example=cases.example_of(_backward_inputs), cases=configs.CASES_OF_BOTH_SIDES, scaled_by=("v",),
)  # fmt: skip
def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Tensor, inter_heads: Tensor | None,
    inter_values: Tensor | None, inter_flows: Tensor | None, d_heads: Tensor, d_values: Tensor,
    flows: Tensor, log_g: Tensor, within: Tensor, bases: Tensor, deg: int,
    side: Side,
) -> Call[None]:  # fmt: skip
    """Follows `intra_chunk.backward`, and takes its inputs and its results."""
    inter, results = (inter_heads, inter_values, inter_flows), (d_heads, d_values, flows)
    tensors = q, k, v, d_out, statistics, *inter, *results, log_g
    arguments = *tensors, gates.unit(deg), within, bases, *side
    spec = intra_chunk.BackwardSpec(q.dtype, q.shape[3], v.shape[3], deg, side.keys)
    return Call(None, spec, arguments, lambda tuning, gpu: _blocks(flows))
