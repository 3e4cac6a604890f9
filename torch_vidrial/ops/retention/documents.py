"""Keeps NaN and inf inside their document, for the reference.

A matrix product would carry them across a weight of 0. So the reference runs with zeros in their
place, and the results that depend on them become NaN afterwards.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def zeroed(x: Tensor) -> Tensor:
    return x.where(x.isfinite(), 0)


def _has_invalid(x: Tensor, dims: int = 1) -> Tensor:
    return ~x.isfinite().flatten(-dims).all(-1)


def _follows(marked: Tensor, closed: Tensor) -> Tensor:
    """Whether a marked token lies at or before each, with no closed gate in between."""
    positions = torch.arange(marked.shape[1], device=marked.device)[:, None]
    last_marked, last_closed = (positions.where(x, -1).cummax(1)[0] for x in (marked, closed))
    return last_marked >= last_closed.clamp_min(0)


def _closed(log_g: Tensor, deg: int) -> Tensor:
    return (log_g.to(torch.promote_types(log_g.dtype, torch.float32)) / deg).exp() == 0


def invalid_results(
    q: Tensor, k: Tensor, v: Tensor, log_g: Tensor, state: Tensor | None, deg: int
) -> tuple[Tensor, Tensor]:
    """Which rows of the output depend on a NaN or an infinity, and which final states do."""
    keys = _has_invalid(k) | _has_invalid(v) | ~(log_g < math.inf)
    first = torch.zeros_like(keys[:, 0]) if state is None else _has_invalid(state, 2)
    seen = _follows(torch.cat([first[:, None], keys], 1), F.pad(_closed(log_g, deg), (0, 0, 1, 0)))
    rows = seen[:, 1:].repeat_interleave(q.shape[2] // k.shape[2], 2) | _has_invalid(q)
    return rows[..., None], seen[:, -1, :, None, None]


def gradient_factors(
    log_g: Tensor, deg: int, results: tuple[Tensor, ...], cotangents: tuple[Tensor, ...]
) -> dict[str, Tensor]:
    """For each input: NaN where a gradient depends on one, and else 1."""
    rows = _has_invalid(results[0]) | _has_invalid(cotangents[0])
    queries, closed = rows.unflatten(2, (log_g.shape[2], -1)).any(3), _closed(log_g, deg)
    last = torch.zeros_like(queries[:, 0])
    if len(results) > 1:
        last = _has_invalid(results[1], 2) | _has_invalid(cotangents[1], 2)
    backwards = torch.cat([queries, last[:, None]], 1).flip(1)
    keys = _follows(backwards, F.pad(closed[:, 1:], (0, 0, 0, 2)).flip(1)).flip(1)[:, :-1]
    gates = keys & ~closed
    masks = rows[..., None], keys[..., None], keys[..., None], gates, gates[:, 0, :, None, None]
    names = "q", "k", "v", "log_g", "initial_state"
    return {name: torch.where(x, math.nan, 1.0) for name, x in zip(names, masks, strict=True)}
