"""Retention over a split sequence, in which only states travel.

Each piece of the sequence is summed into a state, a scan over those finds the state that each piece
starts from, and the pieces then run side by side. Every rank scans one slice of all the states, so
what it sends does not grow with the number of ranks.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.ops.retention.api import power_retention
from torch_vidrial.ops.retention.states import decayed


def _sliced(ranks: Ranks, state: Tensor) -> Tensor:
    """From (..., features, columns) to (ranks, ..., slice)."""
    flat = state.flatten(-2)
    padded = F.pad(flat, (0, -flat.shape[-1] % ranks.count))
    return padded.unflatten(-1, (ranks.count, -1)).movedim(-2, 0)


def _joined(slices: Tensor, shape: torch.Size) -> Tensor:
    return slices.movedim(0, -2).flatten(-2)[..., : shape.numel()].unflatten(-1, shape)


def _scan(
    ranks: Ranks, added: Tensor, decays: Tensor, initial: Tensor | None, with_final: bool
) -> Tensor:
    """From what each own piece adds and keeps, the state before each, and perhaps the last one."""
    slices = _sliced(ranks, added)
    sent = torch.cat([slices, decays[..., None].expand(*slices.shape[:-1], 1)], -1)
    pieces = ranks.in_sequence_order(ranks.exchange(sent).flatten(0, 1))
    start = torch.zeros_like(slices[:, 0]) if initial is None else _sliced(ranks, initial)
    states = [start[ranks.own]]
    for piece in pieces.unbind():
        states.append(piece[..., :-1] + decayed(states[-1], piece[..., -1:]))
    rows = [
        torch.stack([states[piece] for piece in ranks.pieces_of(rank)] + states[-1:] * with_final)
        for rank in range(ranks.count)
    ]
    return _joined(ranks.exchange(torch.stack(rows)), added.shape[-2:])


def unsupported_reason(deg: int) -> str | None:
    return None if deg == 2 else f"degree {deg} has no state"


def retention(
    ranks: Ranks, deg: int, chunk_size: int | None, with_final: bool, q: Tensor, k: Tensor,
    v: Tensor, log_g: Tensor | None, initial_state: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    def as_batch(x: Tensor) -> Tensor:
        return x.unflatten(1, (ranks.pieces, -1)).flatten(0, 1)

    def by_piece(x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, ranks.pieces)).transpose(0, 1)

    q, k, v = map(as_batch, (q, k, v))
    log_g = None if log_g is None else as_batch(log_g)
    # Only the state is wanted, and the keys are the fewest queries that the op takes.
    _, added = power_retention(
        k.detach(), k, v, log_g, chunk_size=chunk_size, return_final_state=True
    )
    totals = added.new_zeros(added.shape[:2])
    if log_g is not None:
        # A gate of NaN is in `added` already, unless a closed one follows it.
        totals = log_g.to(added.dtype).where(log_g < math.inf, 0).sum(1)
    states = _scan(ranks, by_piece(added), by_piece(totals.exp()), initial_state, with_final)
    before = states[: ranks.pieces].transpose(0, 1).contiguous().flatten(0, 1)
    out = power_retention(q, k, v, log_g, chunk_size=chunk_size, initial_state=before)
    out = out.unflatten(0, (-1, ranks.pieces)).flatten(1, 2)
    return [out, states[-1].clone(memory_format=torch.contiguous_format)] if with_final else [out]
