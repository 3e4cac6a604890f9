"""What features are multiplied with, csrc/vidrial/retention/operands.cuh."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.kernels import cases, chunks, configs
from torch_vidrial.ops.retention.kernels.centers import forgotten, of_rows
from torch_vidrial.ops.retention.kernels.chunks import TILE, Side
from torch_vidrial.ops.retention.kernels.gates import Gates

SHIFTS, DELTAS = 0, 1


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    value_size: int


def _formula(
    x: Tensor, out: Tensor | None, remainders: Tensor | None, shifts: Tensor | None,
    centers: Tensor | None, starts: Tensor | None, within: Tensor, bases: Tensor, side: Side,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    heads, wide = x.shape[1], x.to(states.dtype_for(x.dtype))
    values, statistics, roots = states.with_ones(wide), within.new_empty((0, 0, 0, 0)), None
    if out is not None and remainders is not None and shifts is not None:
        deltas, padding = (out * wide + remainders * wide).sum(-1), (0, -side.length % TILE)
        values = torch.cat([wide, -deltas[..., None]], -1)
        planes = F.pad(shifts, padding, value=-math.inf), F.pad(deltas, padding)
        statistics = torch.stack(planes, 2)
        roots = planes[SHIFTS] - within.repeat_interleave(heads // within.shape[1], 1)
    span = slice(side.span.start, side.span.stop)
    values = values[:, :, span]
    if side.span and centers is not None and starts is not None:
        center = of_rows(centers, side, heads)
        if side.keys:
            values[..., :-1] -= center
        else:
            values[..., -1] += (values[..., :-1] * center).sum(-1)
        exponents = Gates(within, bases).to_states(side, heads)
        exponents = exponents if roots is None else exponents + 2 * roots[..., span]
        values *= exponents.exp2()[..., None]
        if side.keys:
            values = values.masked_fill(forgotten(starts, side)[..., None], 0)
    return F.pad(values, (0, 7)), statistics


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    x, out = (problem.tokens(problem.own_heads, values=True) for _ in range(2))
    shifts = problem.statistics()[:, :, SHIFTS, : problem.side.length]
    return (
        x,
        *((None,) * 3 if problem.side.keys else (out, out.bfloat16() / 512, shifts)),
        problem.centers(),
        problem.starts(),
        *problem.gates(),
        problem.side,
    )


@configs.define(
    "_retention_operands",
    "operands",
    "MakeOperands",
    reference=_formula,
    example=cases.example_of(_inputs),
)
def operands_of(
    x: Tensor, out: Tensor | None, remainders: Tensor | None, shifts: Tensor | None,
    centers: Tensor | None, starts: Tensor | None, within: Tensor, bases: Tensor,
    side: Side,
) -> Call[tuple[Tensor, Tensor]]:  # fmt: skip
    """From v, or from d_out and the forward's results. Those give the statistics too."""
    (batch, heads, _, value_size) = x.shape
    tiles = chunks.tiles(side.span.stop if side.keys else side.length)
    operands = x.new_empty((batch, heads, len(side.span), value_size + 8), dtype=torch.bfloat16)
    statistics = within.new_empty((0, 0, 0, 0) if side.keys else (batch, heads, 2, tiles * TILE))
    arguments = (
        x,
        out,
        remainders,
        shifts,
        statistics,
        operands,
        centers,
        starts,
        within,
        bases,
        *side,
    )
    spec, blocks = Spec(x.dtype, value_size), batch * heads * tiles
    return Call((operands, statistics), spec, arguments, lambda tuning, gpu: blocks)
