"""From the chunks' sums to the states, csrc/vidrial/retention/scan.cuh."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.retention import cases, chunks, configs, pairs, states
from torch_vidrial.ops.retention.chunks import Side
from torch_vidrial.ops.retention.gates import Gates
from torch_vidrial.tuning.call import Call

_BLOCK_ROWS, _WARP_ROWS = 32, 4


def _formula(
    sums: Tensor | None, start: Tensor | None, forward: Tensor | None, within: Tensor,
    bases: Tensor, head_size: int, value_size: int, with_end: bool, *rest: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    side, (batch, heads, _), device = Side(*rest), within.shape, within.device
    high, low = pairs.coordinates(head_size, device)
    row = high.maximum(low) * (high.maximum(low) + 1) // 2 + high.minimum(low)
    counted = 1 + ((high != low) & (not side.keys))[:, None]
    carry = within.new_zeros((batch * heads, len(row), value_size + 1, configs.PAIR_FEATURES))
    if start is not None:
        carry += start.flatten(0, 1)[:, row].mT / counted

    before, met, through = Gates(within, bases).before(heads).flatten(0, 1), {}, {}
    for chunk in range(side.chunks)[:: 1 if side.keys else -1]:
        met[chunk] = carry * pairs.copies(head_size, device)[:, None]
        exponent = before[:, side.boundary(chunk + 1)] - before[:, side.boundary(chunk)]
        carry = carry * (2 * exponent).exp2().to(carry.dtype)[:, None, None, None]
        if forward is not None:
            products = (carry * forward[:, chunk]).sum(-1).flatten(1)
            products = torch.nn.functional.pad(products, (0, -products.shape[1] % _BLOCK_ROWS))
            through[chunk] = products.unflatten(1, (-1, _WARP_ROWS)).sum(-1)
        if sums is not None and chunk in side.active:
            carry = carry + sums[:, chunk - side.active.start]

    end = within.new_empty((0, 0, 0, 0))
    if with_end:
        end = within.new_empty(states.shape(batch, heads, head_size, value_size))
        end.flatten(0, 1)[:, row.flatten()] = (carry * counted).mT.flatten(1, 2)

    def in_order(by_chunk: dict[int, Tensor]) -> Tensor:
        return torch.stack([by_chunk[chunk] for chunk in range(side.chunks)], 1)

    return in_order(met), end, in_order(through) if through else within.new_empty((0, 0, 0))


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    side, sizes = problem.side, problem.sizes
    forward = None if side.keys else problem.states(side.chunks)
    tensors = problem.states(len(side.active)), problem.user_state(), forward, *problem.gates()
    return *tensors, sizes.head_size, sizes.value_size, False, *side


@configs.define(
    "_retention_scan", "scan", "Scan", reference=_formula, example=cases.example_of(_inputs)
)
def scan(
    sums: Tensor | None, start: Tensor | None, forward: Tensor | None, within: Tensor,
    bases: Tensor, head_size: int, value_size: int, with_end: bool,
    size: int, count: int, length: int, keys: bool, whole: bool,
) -> Call[tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    """The state that each chunk meets, the last in the user's format, and the flows through."""
    (batch, heads, _), pair_count, columns = within.shape, configs.pairs(head_size), value_size + 1
    tiles = chunks.tiles(pair_count * columns, _BLOCK_ROWS)
    shape = batch * heads, count, pair_count, columns, configs.PAIR_FEATURES
    met = within.new_empty(shape, dtype=torch.bfloat16)
    end = within.new_empty(
        states.shape(batch, heads, head_size, value_size) if with_end else (0,) * 4
    )
    warps = tiles * _BLOCK_ROWS // _WARP_ROWS
    through = within.new_empty((0,) * 3 if forward is None else (batch * heads, count, warps))
    sums, forward, flat = (x if x is None else x.flatten(2, 3) for x in (sums, forward, met))
    side = size, count, length, keys, whole
    arguments = sums, start, forward, flat, end, through, columns, within, bases, *side
    blocks = batch * heads * tiles
    return Call((met, end, through), configs.AnySizes(), arguments, lambda tuning, gpu: blocks)
