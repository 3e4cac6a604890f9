"""For the reference: which sequence each query and key is in, and where. All on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.attention.params import Params


class Positions(NamedTuple):
    """Each is (batch or 1, 1, tokens, 1)."""

    live: Tensor
    sequence: Tensor  # within its row of the batch
    place: Tensor  # within its sequence
    lengths: Tensor  # of the sequences, to be indexed by `sequence`: (batch or 1, 1, sequences, 1)


def _of(x: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> Positions:
    capacity = x.shape[2]
    token = torch.arange(capacity, device=x.device).view(1, 1, -1, 1)
    if offsets is None:
        full = torch.full((1,), capacity, device=x.device)
        lengths = (full if lengths is None else lengths.long().clamp(0, capacity)).view(-1, 1, 1, 1)
        return Positions(token < lengths, torch.zeros_like(token), token, lengths)
    # One more sequence, an empty one, stands for the tokens that are in none.
    offsets = offsets.long().clamp(0, capacity)
    live = (token >= offsets[0]) & (token < offsets[-1])
    sequence = (torch.searchsorted(offsets, token, right=True) - 1).where(
        live, offsets.shape[0] - 1
    )
    lengths = offsets.diff(append=offsets[-1:]).view(1, 1, -1, 1)
    return Positions(live, sequence, token - offsets[sequence], lengths)


def of_queries(p: Params) -> Positions:
    return _of(p.q, p.q_lengths, p.q_offsets)


def of_keys(p: Params, k: Tensor) -> Positions:
    """`k` has no pages."""
    return _of(k, p.kv_lengths, p.kv_offsets)


def nan_if_falling(p: Params) -> Tensor | None:
    """For packed sequences, the factor of `live_sizes.nan_if_falling`."""
    if p.q_offsets is None or p.kv_offsets is None:
        return None
    factor = live_sizes.nan_if_falling("cu_seqlens_q", p.q_offsets, p.q.shape[2])
    return factor * live_sizes.nan_if_falling("cu_seqlens_k", p.kv_offsets, p.k.shape[2])


def spoiled_sequences(*sides: tuple[Tensor, Positions]) -> Tensor:
    """Which packed sequences hold something that is not finite, in any of these tensors."""
    counts = torch.zeros_like(sides[0][1].lengths).flatten()
    for x, positions in sides:
        spoiled = ~x.isfinite().all((0, 1, 3)) & positions.live.flatten()
        counts = counts.index_add(0, positions.sequence.flatten(), spoiled.long())
    return counts > 0
