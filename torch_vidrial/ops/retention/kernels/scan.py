"""From the chunks' sums to the states, csrc/vidrial/retention/scan.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.kernels import cases, configs, pairs
from torch_vidrial.ops.retention.kernels.chunks import Side
from torch_vidrial.ops.retention.kernels.gates import Gates

_BLOCKS_A_PAIR, _WARP_COLUMNS = 2, 8


@dataclass(frozen=True)
class Spec:
    value_size: int
    keys: bool


def _recentered(carry: Tensor, step: Tensor, keys: bool) -> Tensor:
    """A state, or its gradient, once its center has moved by `step`."""
    values, last, step = carry[:, :, :-1], carry[:, :, -1:], step[:, None, :, None]
    if keys:
        return torch.cat([values - step * last, last], 2)
    return torch.cat([values, last + (step * values).sum(2, keepdim=True)], 2)


def _by_warp(products: Tensor) -> Tensor:
    sums = products.unflatten(3, (_BLOCKS_A_PAIR, -1)).sum(4).mT
    sums[..., 0] += sums[..., -1]
    return sums[..., :-1].unflatten(3, (-1, _WARP_COLUMNS)).sum(4).flatten(1)


def _formula(
    sums: Tensor | None, start: Tensor | None, forward: Tensor | None, centers: Tensor,
    starts: Tensor, within: Tensor, bases: Tensor, head_size: int, with_end: bool, side: Side,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (batch, heads, _, value_size), device = centers.shape, within.device
    high, low = pairs.coordinates(head_size, device)
    row = high.maximum(low) * (high.maximum(low) + 1) // 2 + high.minimum(low)
    counted = 1 + ((high != low) & (not side.keys))[:, None]
    before, chunk_states, through = Gates(within, bases).before(heads).flatten(0, 1), {}, {}

    def decay_of(first: int, stop: int) -> Tensor:
        return (2 * (before[:, stop] - before[:, first])).exp2().to(within.dtype).view(-1, 1, 1, 1)

    carry = within.new_zeros((batch * heads, len(row), value_size + 1, configs.PAIR_FEATURES))
    if start is not None:
        carry += start.flatten(0, 1)[:, row].mT / counted
        carry = carry.where(decay_of(0, 1) != 0, 0) if side.keys else carry
    centers, starts = centers.flatten(0, 1), starts.flatten(0, 1)
    center = centers[:, 0 if side.keys else -1]
    carry = _recentered(carry, center, side.keys)
    for chunk in range(side.chunks)[:: 1 if side.keys else -1]:
        chunk_states[chunk] = carry * pairs.copies(head_size, device)[:, None]
        decay = decay_of(side.boundary(chunk), side.boundary(chunk + 1))
        decay = decay.where(starts[:, chunk, None, None, None] < 0, 0)
        step, center = centers[:, chunk + side.keys] - center, centers[:, chunk + side.keys]
        carry = _recentered(states.decayed(carry, decay), step, side.keys)
        if forward is not None:
            through[chunk] = _by_warp((carry * forward[:, chunk]).where(decay != 0, 0))
        if sums is not None and chunk in side.active:
            carry = carry + sums[:, chunk - side.active.start]
    carry = _recentered(carry, -center, side.keys)

    end = within.new_empty((0, 0, 0, 0))
    if with_end:
        end = within.new_empty(states.shape(batch, heads, head_size, value_size))
        end.flatten(0, 1)[:, row.flatten()] = (carry * counted).mT.flatten(1, 2)

    def in_order(by_chunk: dict[int, Tensor]) -> Tensor:
        return torch.stack([by_chunk[chunk] for chunk in range(side.chunks)], 1)

    return (
        in_order(chunk_states),
        end,
        in_order(through) if through else within.new_empty((0, 0, 0)),
    )


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    side, sizes = problem.side, problem.sizes
    forward = None if side.keys else problem.states(side.chunks)
    tensors = problem.states(len(side.active)), problem.user_state(), forward, problem.centers()
    return *tensors, problem.starts(), *problem.gates(), sizes.head_size, False, side


@configs.define(
    "_retention_scan", "scan", "Scan", reference=_formula, example=cases.example_of(_inputs),
    cases=configs.CASES_OF_BOTH_SIDES,
)  # fmt: skip
def scan(
    sums: Tensor | None, start: Tensor | None, forward: Tensor | None, centers: Tensor,
    starts: Tensor, within: Tensor, bases: Tensor, head_size: int, with_end: bool,
    side: Side,
) -> Call[tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    """The state that each chunk reads, the last in the user's format, and the flows through."""
    (batch, heads, _, value_size), pair_count = centers.shape, configs.pairs(head_size)
    shape = batch * heads, side.chunks, pair_count, value_size + 1, configs.PAIR_FEATURES
    chunk_states = within.new_empty(shape, dtype=torch.bfloat16)
    end = within.new_empty(
        states.shape(batch, heads, head_size, value_size) if with_end else (0,) * 4
    )
    warps = pair_count * _BLOCKS_A_PAIR * value_size // _WARP_COLUMNS
    through = within.new_empty((0,) * 3 if forward is None else (batch * heads, side.chunks, warps))
    arguments = (
        sums,
        start,
        forward,
        chunk_states,
        end,
        through,
        centers,
        starts,
        within,
        bases,
        *side,
    )
    blocks = batch * heads * pair_count * _BLOCKS_A_PAIR
    return Call(
        (chunk_states, end, through),
        Spec(value_size, side.keys),
        arguments,
        lambda tuning, gpu: blocks,
    )
