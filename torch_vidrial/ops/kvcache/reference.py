"""The append in plain PyTorch. It never waits for a size on the GPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops.kvcache.params import Params


def _rotated(x: Tensor, positions: Tensor, p: Params) -> Tensor:
    """An angle past the tables is NaN."""
    if p.rotary_cos is None or p.rotary_sin is None:
        return x
    (known, pairs), wide = p.rotary_cos.shape, torch.promote_types(x.dtype, torch.float32)
    cos, sin = (
        F.pad(table, (0, 0, 0, 1), value=math.nan)[positions.clamp(max=known), None].to(wide)
        for table in (p.rotary_cos, p.rotary_sin)
    )
    dim, shape = (-1, (pairs, 2)) if p.rotary_interleaved else (-2, (2, pairs))
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(dim)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def _write(cache: Tensor, page: Tensor, row: Tensor, tokens: Tensor, valid: Tensor) -> None:
    """A token that is not valid repeats a write that is, or if none is, writes what is there."""
    if valid.numel() == 0 or cache.numel() == 0:
        return
    valid, number = valid.flatten(), torch.arange(valid.numel(), device=valid.device)
    source, some = number.where(valid, valid.int().argmax()), valid.any()
    at = tuple(index.flatten()[source].where(some, 0) for index in (page, row))
    cache.index_put_(at, tokens.flatten(0, 1)[source].where(some, cache[0, 0]))


def append(p: Params) -> list[Tensor]:
    """Updates the caches, and gives the queries and the lengths to attend with.

    A sequence that would overflow writes nothing, and its queries become NaN.
    """
    assert p.k is not None and p.v is not None and p.cache_seqlens is not None
    (batch, rows), new, (pages, page_size) = p.q.shape[:2], p.k.shape[1], p.k_cache.shape[:2]
    fits = (p.cache_seqlens >= 0) & (p.cache_seqlens <= p.capacity - new)
    first = p.cache_seqlens.long().where(fits, 0)[:, None]
    sequence, query, token = (torch.arange(n, device=p.q.device) for n in (batch, rows, new))

    table = sequence[:, None] if p.page_table is None else p.page_table.long()
    positions = first + token
    page = table.gather(1, positions // page_size)
    valid = fits[:, None] & (page >= 0) & (page < pages)
    q = _rotated(p.q, first + query * p.queries_advance, p)
    _write(p.k_cache, page, positions % page_size, _rotated(p.k, positions, p), valid)
    _write(p.v_cache, page, positions % page_size, p.v, valid)
    lengths = (first[:, 0] + new).where(fits, p.capacity).int()
    return [q.where(fits[:, None, None, None], math.nan), lengths]
