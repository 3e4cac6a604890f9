"""The gates' sums, csrc/vidrial/retention/gates.cuh, and their gradient."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention.kernels import cases, chunks, configs
from torch_vidrial.ops.retention.kernels.chunks import LAG, TILE, Side

_CLOSED = -160
_WARPS = 8


class Gates(NamedTuple):
    within: Tensor
    bases: Tensor

    def before(self, heads: int) -> Tensor:
        """The sum before each position, for references. `heads` may be those of the queries."""
        sums = self.within + self.bases[..., :-1].repeat_interleave(TILE, -1)
        return F.pad(sums, (1, 0)).repeat_interleave(heads // sums.shape[1], 1)

    def to_states(self, side: Side, heads: int) -> Tensor:
        """For references: at degree 2, log2 of the decay between each row and its state."""
        before = self.before(heads)
        sums = [
            before[..., 1:][..., side.rows(chunk)]
            - before[..., side.boundary(chunk + side.keys), None]
            for chunk in side.active
        ]
        return torch.cat(sums, -1) * (-2 if side.keys else 2)


def unit(deg: int) -> float:
    return math.log2(math.e) / deg


def is_closed(log_g: Tensor, deg: int) -> Tensor:
    return log_g.float() * unit(deg) < _CLOSED


def _formula(k: Tensor, log_g: Tensor | None, deg: int) -> tuple[Tensor, Tensor]:
    gates = k.new_zeros(k.shape[:3]) if log_g is None else (log_g * unit(deg)).clamp_min(_CLOSED)
    gates = F.pad(gates, (0, -gates.shape[2] % TILE)).unflatten(2, (-1, TILE))
    valid = gates <= -_CLOSED
    within = gates.where(valid, 0).cumsum(-1)
    return within.where(valid, math.nan).flatten(2), F.pad(within[..., -1], (1, 0))


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    k = problem.tokens(problem.key_heads)
    return k, -k[..., 0].float().abs(), problem.deg


@configs.define(
    "_retention_gates", "gates", "SumGates", reference=_formula, example=cases.example_of(_inputs)
)
def tile_sums(k: Tensor, log_g: Tensor | None, deg: int) -> Call[tuple[Tensor, Tensor]]:
    """The sums within each tile, and after a zero, each tile's total. Of k it needs the shape."""
    batch, heads, length, _ = k.shape
    tiles = chunks.tiles(length)
    within = k.new_empty((batch, heads, tiles * TILE), dtype=torch.float32)
    totals = k.new_empty((batch, heads, tiles + 1), dtype=torch.float64)
    blocks = chunks.tiles(batch * heads * tiles, _WARPS)
    arguments = log_g, unit(deg), within, totals
    return Call((within, totals), configs.AnySizes(), arguments, lambda tuning, gpu: blocks)


def summed(k: Tensor, log_g: Tensor | None, deg: int) -> Gates:
    within, totals = tile_sums(k, log_g, deg)
    return Gates(within, totals.cumsum(-1))


class Flows(NamedTuple):
    """For each token of one side, the sums of its weights times their gradients."""

    side: Side
    intra: Tensor
    inter: Tensor | None

    def by_key_head(self, heads: int) -> Tensor:
        """Intra- and inter-chunk flows, each before a zero for the running sum to start from."""
        (batch, own_heads, length), span = self.intra.shape, self.side.span
        both = self.intra.new_zeros((2, batch, own_heads, length + 1), dtype=torch.float64)
        both[0, ..., :-1] = self.intra
        if self.inter is not None:
            both[1, ..., span.start : span.stop] = self.inter
        return both if own_heads == heads else both.unflatten(2, (heads, -1)).sum(3)


def gradient(
    log_g: Tensor, deg: int, queries: Flows, keys: Flows, through: Tensor | None
) -> Tensor:
    """A gate's gradient is the flow from the keys before it to the queries from it on.

    Both sides round an intra-chunk flow alike, so those can cancel over the whole length.
    Inter-chunk ones cannot, so each chunk sums what its queries take, what its keys give, and what
    passes through it. The sums run from the end, so that no earlier document enters them.
    """
    (_, length, heads), side = log_g.shape, keys.side
    taken, given = queries.by_key_head(heads), keys.by_key_head(heads)
    sums = _sum_from_each(torch.stack([(taken - given).sum(0), taken[1], given[1]]))
    found = sums[0, ..., :-1]
    if queries.inter is not None or keys.inter is not None:
        starts = torch.arange(side.chunks, device=log_g.device) * side.size
        ends, boundaries = (starts + side.size).clamp_max(length), (starts - LAG).clamp_min(0)
        constants = (
            sums[2][..., boundaries] - sums[1][..., ends] + (0 if through is None else through)
        )
        chunk_of = torch.arange(LAG, LAG + length, device=log_g.device) // side.size
        found = found + constants[..., chunk_of.clamp_max(side.chunks - 1)]
    closed = is_closed(log_g, deg)
    if not queries.side.whole:  # nothing comes before the first gate
        closed[:, 0].fill_(True)
    return log_g.new_empty(log_g.shape).copy_(found.mT).masked_fill_(closed, 0)


def _sum_from_each(x: Tensor) -> Tensor:
    """To the end. In two levels, because PyTorch gives each row to one block."""
    length = x.shape[-1]
    pieces = F.pad(x, (-length % 256, 0)).flip(-1).unflatten(-1, (-1, 256)).cumsum(-1)
    pieces[..., 1:, :] += pieces[..., :-1, -1].cumsum(-1)[..., None]
    return pieces.flatten(-2)[..., :length].flip(-1)
