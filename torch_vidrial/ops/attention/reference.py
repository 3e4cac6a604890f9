"""Attention in plain PyTorch: the CPU implementation, and the judge of every kernel config.

It reads no size on the host, so it also compiles and captures.
"""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops.attention import dropout
from torch_vidrial.ops.attention.options import Options, scale_for

# Queries go a block at a time, so that no more scores than this exist at once.
_MOST_SCORES = 1 << 27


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


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _row_blocks(q: Tensor, k: Tensor) -> list[slice]:
    rows, scores_per_row = q.shape[2], q.shape[0] * q.shape[1] * k.shape[2]
    symbolic = torch.compiler.is_compiling() or not isinstance(rows * scores_per_row, int)
    if symbolic or rows * scores_per_row <= _MOST_SCORES:
        return [slice(None)]
    step = max(1, _MOST_SCORES // scores_per_row)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """Stacks the rows of the heads in each group."""
    batch, heads, rows, cols = x.shape
    return x.reshape(batch, groups, (heads // groups if groups else 1) * rows, cols)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    return (_by_group(a, b.shape[1]) @ b).view(*a.shape[:3], b.shape[3])


class _Weights(NamedTuple):
    softmax: Tensor
    dropped: Tensor  # what multiplies the values
    lse: Tensor
    capped: Tensor | None  # the softcap's tanh


def _weights(
    q: Tensor, k: Tensor, block: slice, options: Options, live_rows: Tensor, live_keys: Tensor
) -> _Weights:
    (batch, heads, rows, head_size), keys = q.shape, k.shape[2]
    row, key = torch.arange(rows, device=q.device)[block, None], torch.arange(keys, device=q.device)
    position = row if options.top_left else row + live_keys - live_rows
    keep = (key < live_keys) & (row < live_rows)
    keep = keep if options.left is None else keep & (position - key <= options.left)
    keep = keep if options.reach is None else keep & (key - position <= options.reach)

    scores = _grouped_product(q[:, :, block], k.mT) * scale_for(options.scale, head_size)
    capped = None
    if options.softcap is not None:
        capped = torch.tanh(scores / options.softcap)
        scores = options.softcap * capped
    if options.mask is not None:
        part = options.mask.expand(batch, heads, rows, keys)[:, :, block]
        if part.dtype == torch.bool:
            keep = keep & part
        else:
            scores = scores + part.to(scores.dtype)
    softmax, lse = _softmax(scores.where(keep, -math.inf), options.sinks)
    dropped = softmax
    if options.seeds is not None:
        stays = dropout.stays(options.seeds, heads, row, key, options.dropout_p)
        dropped = softmax * stays * dropout.rescale(options.dropout_p)
    return _Weights(softmax, dropped, lse.where(row < live_rows, -math.inf).squeeze(-1), capped)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output in q's dtype, and the log-sum-exp in the working dtype: float32 or wider."""
    if page_table is not None:
        k, v = _unpaged(k, page_table), _unpaged(v, page_table)
    dtype, (q, k, v) = q.dtype, map(_widened, (q, k, v))
    live_rows = _live(q_lengths, q.shape[2], q.device)
    live_keys = _live(kv_lengths, k.shape[2], q.device)
    if q_lengths is not None:
        q = _zero_past(q, live_rows)
    if kv_lengths is not None:
        k, v = _zero_past(k, live_keys), _zero_past(v, live_keys)

    outs, lses = [], []
    with _without_autocast(q.device):
        for block in _row_blocks(q, k):
            weights = _weights(q, k, block, options, live_rows, live_keys)
            outs.append(_grouped_product(weights.dropped, v))
            lses.append(weights.lse)
    out = torch.cat(outs, 2)
    return (out if q_lengths is None else _zero_past(out, live_rows)).to(dtype), torch.cat(lses, 2)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, deltas: Tensor, options: Options, groups: int
) -> dict[str, Tensor]:
    """Those of "q", "k", "v" and of a float mask, "b". Keys and values get `groups` heads.

    As in any formula computed in q's dtype, the weights and their gradients are rounded to it.
    """
    dtype, (q, k, v, d_out) = q.dtype, map(_widened, (q, k, v, d_out))
    live = _live(None, q.shape[2], q.device), _live(None, k.shape[2], q.device)
    scale, mask = scale_for(options.scale, q.shape[3]), options.mask
    found = {"q": torch.zeros_like(q)}
    found |= {n: x.new_zeros((x.shape[0], groups, *x.shape[2:])) for n, x in (("k", k), ("v", v))}
    if mask is not None and mask.is_floating_point():
        found["b"] = q.new_zeros(mask.shape)

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).to(q.dtype)

    with _without_autocast(q.device):
        for block in _row_blocks(q, k):
            weights = _weights(q, k, block, options, *live)
            d_scores = weights.dropped * _grouped_product(d_out[:, :, block], v.mT)
            d_scores -= weights.softmax * deltas[:, :, block, None]
            if (d_bias := found.get("b")) is not None:
                part = d_bias if d_bias.shape[2] == 1 else d_bias[:, :, block]
                part += rounded(d_scores).sum_to_size(part.shape)
            if weights.capped is not None:
                d_scores *= 1 - weights.capped**2
            d_scores = rounded(d_scores)
            found["q"][:, :, block] = _grouped_product(d_scores, k) * scale
            found["k"] += _by_group(d_scores, groups).mT @ _by_group(q[:, :, block], groups) * scale
            dropped = _by_group(rounded(weights.dropped), groups)
            found["v"] += dropped.mT @ _by_group(d_out[:, :, block], groups)
    return {name: x if name == "b" else x.to(dtype) for name, x in found.items()}
