"""Packed queries against paged keys. The kernels take pages with a padded batch of queries."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.flash_attn import conventions
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.attention.api import attention


def attend(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, kv_lengths: Tensor,
    block_table: Tensor, **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """As `tv.varlen_attention`. A sequence with more than `longest` queries gets NaN."""
    conventions.check_rank(conventions.PACKED, q=q)
    conventions.check_rank(conventions.PAGED, k=k, v=v)
    (tokens, heads, _), sequences = q.shape, offsets.shape[0] - 1
    if tokens == 0 or sequences == 0:
        out = q.new_zeros((tokens, heads, v.shape[3]))
        lse = q.new_full((heads, tokens), -math.inf, dtype=torch.float32)
        return (out, lse) if options["return_lse"] else out
    longest = torch.sym_max(torch.sym_min(int(longest), tokens), 1)
    sound = live_sizes.nan_if_falling("cu_seqlens_q", offsets, tokens) == 1
    offsets = offsets.long().clamp(0, tokens)
    q_lengths, token = offsets.diff(), torch.arange(tokens, device=q.device)

    padded = q[(offsets[:-1, None] + token[:longest]).clamp(max=tokens - 1)]
    found = attention(
        *(x.transpose(1, 2) for x in (padded, k, v)),
        q_lengths=q_lengths, kv_lengths=kv_lengths, page_table=block_table, **options,
    )  # fmt: skip

    sequence = (torch.searchsorted(offsets, token, right=True) - 1).clamp(0, sequences - 1)
    row = (token - offsets[sequence]).clamp(0, longest - 1)
    live = (token >= offsets[0]) & (token < offsets[-1])
    right = (q_lengths[sequence] <= longest) & (sound & (kv_lengths >= 0).all())
    kept, filler = (live & right)[:, None], torch.where(right, 0.0, math.nan)[:, None]

    def packed(x: Tensor) -> Tensor:
        return x[sequence, :, row].where(kept[..., None], filler[..., None].to(x.dtype))

    if isinstance(found, Tensor):
        return packed(found)
    return packed(found[0]), found[1][sequence, :, row].where(
        kept, filler - math.inf
    ).T.contiguous()
