"""Attention in plain PyTorch: the CPU implementation, and the judge of every kernel config.

It reads no size on the host, so it also compiles and captures.
"""

import contextlib
import math

import torch
from torch import Tensor

# Queries go a block at a time, so that no more scores than this exist at once.
_MOST_SCORES = 1 << 27


def default_scale(head_size: int) -> float:
    return 1 / math.sqrt(head_size) if head_size else 1.0


def _live(lengths: Tensor | None, capacity: int, device: torch.device) -> Tensor:
    if lengths is None:
        return torch.full((1, 1, 1, 1), capacity, device=device)
    return lengths.long().clamp(0, capacity).view(-1, 1, 1, 1)


def _zero_past(x: Tensor, live: Tensor) -> Tensor:
    return x.where(torch.arange(x.shape[2], device=x.device)[:, None] < live, 0)


def _unpaged(pages: Tensor, page_table: Tensor) -> Tensor:
    """A page number out of range reads as a page of NaN."""
    known = (page_table >= 0) & (page_table < pages.shape[0])
    pool = pages if pages.shape[0] else pages.new_zeros((1, *pages.shape[1:]))
    gathered = pool[page_table.where(known, 0)].where(known[..., None, None, None], math.nan)
    return gathered.transpose(1, 2).flatten(2, 3)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights and the log-sum-exp. A row with nothing in it has zero weights and gradients."""
    extra = scores.new_full((), -math.inf) if sinks is None else sinks.view(-1, 1, 1).to(scores)
    top = scores.amax(-1, keepdim=True) if scores.shape[-1] else extra.expand(*scores.shape[:-1], 1)
    top = torch.maximum(top, extra).detach()
    empty = top == -math.inf
    top = top.masked_fill(empty, 0)
    weights = (scores - top).exp()
    total = (weights.sum(-1, keepdim=True) + (extra - top).exp()).masked_fill(empty, 1)
    return weights / total, (top + total.log()).masked_fill(empty, -math.inf)


def _row_blocks(rows: int, scores_per_row: int) -> list[slice]:
    symbolic = torch.compiler.is_compiling() or not isinstance(rows * scores_per_row, int)
    if symbolic or rows * scores_per_row <= _MOST_SCORES:
        return [slice(None)]
    step = max(1, _MOST_SCORES // scores_per_row)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    top_left: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output in q's dtype, and the log-sum-exp in the working dtype: float32 or wider."""
    if page_table is not None:
        k, v = _unpaged(k, page_table), _unpaged(v, page_table)
    (batch, heads, rows, head_size), (_, key_heads, keys, _) = q.shape, k.shape
    dtype, group = q.dtype, heads // key_heads if key_heads else 1
    q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v))
    live_rows, live_keys = _live(q_lengths, rows, q.device), _live(kv_lengths, keys, q.device)
    if q_lengths is not None:
        q = _zero_past(q, live_rows)
    if kv_lengths is not None:
        k, v = _zero_past(k, live_keys), _zero_past(v, live_keys)
    left, right = window or (None, None)
    right = 0 if causal else right
    key = torch.arange(keys, device=q.device)

    def grouped_product(a: Tensor, b: Tensor) -> Tensor:
        product = a.reshape(batch, key_heads, group * a.shape[2], a.shape[3]) @ b
        return product.view(batch, heads, a.shape[2], b.shape[3])

    def attend(block: slice) -> tuple[Tensor, Tensor]:
        row = torch.arange(rows, device=q.device)[block, None]
        position = row if top_left else row + live_keys - live_rows
        keep = (key < live_keys) & (row < live_rows)
        keep = keep if left is None else keep & (key >= position - left)
        keep = keep if right is None else keep & (key <= position + right)

        scores = grouped_product(q[:, :, block], k.mT)
        scores = scores * (default_scale(head_size) if scale is None else scale)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if mask is not None:
            part = mask.expand(batch, heads, rows, keys)[:, :, block]
            if part.dtype == torch.bool:
                keep = keep & part
            else:
                scores = scores + part.to(scores.dtype)
        weights, lse = _softmax(scores.where(keep, -math.inf), sinks)
        out = grouped_product(torch.nn.functional.dropout(weights, dropout_p), v)
        return out.where(row < live_rows, 0), lse.where(row < live_rows, -math.inf).squeeze(-1)

    with _without_autocast(q.device):
        blocks = [attend(block) for block in _row_blocks(rows, batch * heads * keys)]
    return torch.cat([b[0] for b in blocks], 2).to(dtype), torch.cat([b[1] for b in blocks], 2)
