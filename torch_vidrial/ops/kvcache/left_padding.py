"""`cache_leftpad` as pages of one token, so that the padding is never read and may hold NaN."""

import math

import torch
from torch import Tensor

from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.kvcache.params import token_strides


def skipped(p: Params, padding: Tensor) -> Params:
    """`p` has no pages, or one for each sequence."""
    (sequences, _, capacity, _), device = p.k.shape, p.q.device
    if sequences == 0 or capacity == 0:
        return p
    strides = token_strides(p.k.transpose(1, 2))
    pages_a_sequence, pages_a_token = (n // (math.gcd(*strides) or 1) for n in strides)
    pages = (sequences - 1) * pages_a_sequence + (capacity - 1) * pages_a_token + 1

    def pool(x: Tensor) -> Tensor:
        step = math.gcd(*token_strides(x.transpose(1, 2)))
        shape = pages, x.shape[1], 1, x.shape[3]
        return x.as_strided(shape, (step, x.stride(1), step, x.stride(3)))

    padding, own = padding.long().clamp(0, capacity), p.page_table
    own = torch.arange(p.q.shape[0], device=device)[:, None] if own is None else own.long()
    tokens = padding[:, None] + torch.arange(capacity, device=device)
    table = own * pages_a_sequence + tokens * pages_a_token
    if p.page_table is not None:
        table = table.where((own >= 0) & (own < sequences), -1)
    ends = capacity if p.kv_lengths is None else p.kv_lengths.clamp(max=capacity)
    return p._replace(k=pool(p.k), v=pool(p.v), page_table=table, kv_lengths=ends - padding)
