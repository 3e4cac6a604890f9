"""The references of the intra-chunk kernels. With `documents`, they are those of the repairs."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.kernels.centers import of_rows
from torch_vidrial.ops.retention.kernels.chunks import Side
from torch_vidrial.ops.retention.kernels.gates import Gates
from torch_vidrial.ops.retention.kernels.operands import DELTAS, SHIFTS

_FORMULA_ROWS = 1024


class _Mask(NamedTuple):
    """Keeps NaN and inf to the pairs that are `seen`. With None they spread, as in MMA."""

    seen: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.seen is None else x.where(self.seen, 0)

    def product(self, weights: Tensor, x: Tensor, *, transposed: bool = False) -> Tensor:
        weights = self(weights).mT if transposed else self(weights)
        if self.seen is None:
            return weights @ x
        reached = (self.seen.mT if transposed else self.seen).float() @ (~x.isfinite()).float()
        return (weights @ x.nan_to_num(0, 0, 0)).masked_fill(reached > 0, math.nan)


def _blocks(
    q: Tensor, k: Tensor, gates: Gates, side: Side, documents: Tensor | None
) -> Iterator[tuple[Any, ...]]:
    """Some rows, their keys, their scores, log2 of their decays' roots, and their mask."""
    sums, queries = gates.before(q.shape[1])[..., 1:], side._replace(keys=False)
    for chunk in range(side.chunks):
        own = queries.rows(chunk)
        for row in range(own.start, own.stop, _FORMULA_ROWS):
            rows = slice(row, min(row + _FORMULA_ROWS, own.stop))
            cols = slice(side.boundary(chunk), rows.stop)
            exponents = (sums[..., rows, None] - sums[..., None, cols]).to(gates.within.dtype)
            seen = torch.ones(exponents.shape[2:], dtype=torch.bool, device=q.device)
            seen = seen.tril(row - cols.start)
            if documents is not None:
                seen = seen & (documents[..., rows, None] == documents[..., None, cols])
            exponents, mask = (
                exponents.where(seen, -math.inf),
                _Mask(None if documents is None else seen),
            )
            yield rows, cols, q[:, :, rows] @ k[:, :, cols].mT, exponents, mask


def _ungrouped(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in tensors]


def _at_full_length(inter: Tensor, side: Side) -> Tensor:
    return F.pad(inter, (0, 0, side.span.start, side.length - side.span.stop))


def forward(
    q: Tensor, k: Tensor, v: Tensor, numerators: Tensor | None, denominators: Tensor | None,
    centers: Tensor | None, within: Tensor, bases: Tensor, deg: int, for_backward: bool, side: Side,
    documents: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (k, v, own_sums) = _ungrouped(q, k, states.with_ones(v), within)
    inter = within.new_zeros(v.shape)
    if numerators is not None and denominators is not None and centers is not None:
        numerators = numerators + denominators[..., None] * of_rows(centers, side, q.shape[1])
        inter = _at_full_length(torch.cat([numerators, denominators[..., None]], 3), side)
        inter = inter.masked_fill(inter[..., -1:] <= 0, 0)
    out, shifts = torch.empty_like(inter[..., 1:]), torch.empty_like(inter[..., 0])
    for rows, cols, scores, exponents, mask in _blocks(q, k, Gates(within, bases), side, documents):
        roots, past = mask(scores * exponents.exp2()), inter[:, :, rows]
        largest = roots.abs().amax(3, keepdim=True).maximum(past[..., -1:].sqrt()).clamp_min(1e-15)
        weights = ((roots / largest) ** deg).to(v.dtype).to(past.dtype)
        sums = mask.product(weights, v[:, :, cols].to(past.dtype)) + past / largest**2
        total = sums[..., -1:]
        out[:, :, rows] = (sums[..., :-1] / total).masked_fill(total == 0, 0)
        root = (largest.log2() + total.log2() / deg).masked_fill(total == 0, math.inf)
        if documents is None:
            root = root.where(sums.sum(3, keepdim=True).isfinite(), math.nan)
        shifts[..., rows] = own_sums[..., rows] - root[..., 0]
    return out, (out - out.to(q.dtype))[:, :, : side.length * for_backward], shifts


def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Tensor, inter_heads: Tensor | None,
    inter_values: Tensor | None, within: Tensor, bases: Tensor, deg: int, side: Side,
    documents: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    key_heads = k.shape[1]
    k, v, own_sums = _ungrouped(q, k, v, within)
    d_heads, d_values, flows = (within.new_zeros(x.shape) for x in (q, v, q[..., 0]))
    roots_of_rows, deltas = statistics[:, :, SHIFTS] - own_sums, statistics[:, :, DELTAS]
    for rows, cols, scores, exponents, mask in _blocks(q, k, Gates(within, bases), side, documents):
        decays = (exponents + roots_of_rows[..., rows, None]).exp2()
        roots, gradients = scores * decays, d_out[:, :, rows]
        d_weights = gradients.to(decays.dtype) @ v[:, :, cols].mT.to(decays.dtype)
        slopes = roots ** (deg - 1) * (d_weights - deltas[..., rows, None])
        d_scores = (deg * slopes * decays).to(q.dtype)
        if side.keys:
            d_heads[:, :, cols] += mask.product(d_scores, q[:, :, rows], transposed=True)
            d_values[:, :, cols] += mask.product(
                (roots**deg).to(q.dtype), gradients, transposed=True
            )
            flows[..., cols] += mask(slopes * roots).sum(2)
        else:
            d_heads[:, :, rows] = mask.product(d_scores, k[:, :, cols])
            flows[..., rows] = mask(slopes * roots).sum(3)
    if side.keys:
        grouped = (x.unflatten(1, (key_heads, -1)) for x in (d_heads, d_values, flows))
        d_heads, d_values, flows = (x.sum(2) for x in grouped)
    for sums, inter in (d_heads, inter_heads), (d_values, inter_values):
        sums += 0 if inter is None else _at_full_length(inter, side)
    return d_heads, d_values if side.keys else d_values[:, :, :0], flows
