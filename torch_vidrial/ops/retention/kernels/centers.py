"""The states' centers and the documents' starts, csrc/vidrial/retention/centers.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.kernels import cases, configs, gates
from torch_vidrial.ops.retention.kernels.chunks import Side

# The mean of so many values is within a tenth of their deviation.
_TOKENS = 128


@dataclass(frozen=True)
class Spec(configs.Sizes):
    tokens: int = _TOKENS


def chunks_of_rows(side: Side, device: torch.device) -> Tensor:
    """For references: the chunk of each row of the span."""
    rows = torch.arange(side.span.start, side.span.stop, device=device)
    stops = torch.tensor([side.rows(chunk).stop for chunk in range(side.chunks)], device=device)
    return torch.bucketize(rows, stops, right=True)


def of_rows(centers: Tensor, side: Side, heads: int) -> Tensor:
    """For references: the center of the state that each row of the span meets."""
    own = centers[:, :, chunks_of_rows(side, centers.device) + side.keys]
    return own.repeat_interleave(heads // centers.shape[1], 1)


def forgotten(starts: Tensor, keys: Side) -> Tensor:
    """For references: whether a closed gate lies between each key of the span and its state."""
    rows = torch.arange(keys.span.stop, device=starts.device)
    return rows < starts[..., chunks_of_rows(keys, starts.device)]


def _formula(
    k: Tensor, v: Tensor, log_g: Tensor | None, initial: Tensor | None, within: Tensor,
    bases: Tensor, side: Side,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    before = gates.Gates(within, bases).before(k.shape[1])
    positions = torch.arange(side.length, device=k.device, dtype=torch.int32)
    closed = gates.is_closed(k.new_zeros(k.shape[:3]) if log_g is None else log_g, 2)
    sums, starts = [within.new_zeros((*v.shape[:2], v.shape[3] + 1))], []
    if initial is not None:
        a = torch.arange(k.shape[3], device=k.device)
        sums = [initial[:, :, a * (a + 3) // 2].sum(2)]
    for rows in map(side.rows, range(side.chunks)):
        starts.append(positions[rows].where(closed[..., rows], -1).amax(2))
        latest = slice(max(rows.start, rows.stop - _TOKENS), rows.stop)
        keys, values = (x[:, :, latest].to(within.dtype) for x in (k, v))
        decays = (2 * (before[..., rows.stop, None] - before[..., 1:][..., latest])).exp2()
        terms = states.with_ones(values) * (keys.square().sum(3) * decays.to(keys.dtype))[..., None]
        sums.append(terms.where((positions[latest] >= starts[-1][..., None])[..., None], 0).sum(2))
    means = torch.stack([x[..., :-1] / x[..., -1:] for x in sums], 2)
    return means.where(means.abs() < 1e30, 0), torch.stack(starts, 2)


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    k, v = problem.tokens(problem.key_heads), problem.tokens(problem.key_heads, values=True)
    side = problem.side._replace(keys=True)
    return k, v, problem.log_g(), problem.user_state().abs(), *problem.gates(), side


@configs.define(
    "_retention_centers", "centers", "FindCenters", reference=_formula,
    example=cases.example_of(_inputs),
)  # fmt: skip
def find_centers(
    k: Tensor, v: Tensor, log_g: Tensor | None, initial: Tensor | None, within: Tensor,
    bases: Tensor, side: Side,
) -> Call[tuple[Tensor, Tensor]]:  # fmt: skip
    """The center at each boundary of the keys' chunks, and each chunk's last closed gate or -1."""
    (batch, heads, _, head_size), value_size = k.shape, v.shape[3]
    centers = within.new_empty((batch, heads, side.chunks + 1, value_size))
    starts = within.new_empty((batch, heads, side.chunks), dtype=torch.int32)
    tensors = k, v, log_g, initial, centers, starts
    spec, blocks = Spec(k.dtype, head_size, value_size), batch * heads * (side.chunks + 1)
    arguments = *tensors, gates.unit(2), within, bases, *side
    return Call((centers, starts), spec, arguments, lambda tuning, gpu: blocks)
