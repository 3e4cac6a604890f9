"""Attention in plain PyTorch: the CPU implementation, and the judge of every kernel config.

It never waits for a size on the GPU, so it also compiles and captures.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_vidrial import _torch_compat
from torch_vidrial.jit.call import leaves
from torch_vidrial.ops.attention import dropout, mods, positions, remainders
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.attention.positions import Positions
from torch_vidrial.ops.built_in import E4M3, without_autocast
from torch_vidrial.runtime.shortcut import needs_gradients
from torch_vidrial.tracing.interpreter import Values

# Queries go a block at a time, so that no more scores than this exist at once.
_MOST_SCORES, _MOST_SCORES_ON_CPU = 1 << 27, 1 << 22


def _known(page_table: Tensor, pages: Tensor) -> Tensor:
    return (page_table >= 0) & (page_table < pages.shape[0])


def _unpaged(pages: Tensor, page_table: Tensor) -> Tensor:
    """A page number out of range reads as a page of zeros."""
    known = _known(page_table, pages)
    pool = pages if pages.shape[0] else pages.new_zeros((1, *pages.shape[1:]))
    gathered = pool[page_table.where(known, 0)]
    gathered = gathered.float() if pages.dtype == E4M3 else gathered  # which `where` does not take
    gathered = gathered.where(known[..., None, None, None], 0)
    return gathered.transpose(1, 2).flatten(2, 3)


def _lacks_a_key(known: Tensor, p: Params, rows: Positions, keys: Positions) -> Tensor:
    """Whether a sequence has a live key, from its first query's window on, that is not `known`."""
    needed = keys.live
    if p.left is not None:
        first = 0 if p.top_left else keys.lengths - rows.lengths
        needed = needed & (first - keys.place <= p.left)
    return (needed & ~known[:, None, :, None]).any(2, keepdim=True)


def _cleaned(x: Tensor, own: Positions, p: Params) -> Tensor:
    """Zero times NaN is NaN, so what one sequence must not see of another has to be finite."""
    if not p.ragged:
        return x
    return x.where(own.live if p.q_offsets is None else own.live & x.isfinite(), 0)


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


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _row_blocks(q: Tensor, k: Tensor) -> list[slice]:
    rows, scores_per_row = q.shape[2], q.shape[0] * q.shape[1] * k.shape[2]
    symbolic = torch.compiler.is_compiling() or not isinstance(rows * scores_per_row, int)
    most = _MOST_SCORES_ON_CPU if q.is_cpu else _MOST_SCORES
    if symbolic or rows * scores_per_row <= most:
        return [slice(None)]
    step = max(1, most // scores_per_row)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _can_recompute(*inputs: object) -> bool:
    """Checkpointing serves plain autograd alone."""
    transformed = _torch_compat.transforms_active() or _torch_compat.in_forward_mode()
    return needs_gradients(inputs) and not transformed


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
    modified: Values | None  # those of a score mod


def _weights(
    q: Tensor, k: Tensor, block: slice, p: Params, of_rows: Positions, of_keys: Positions
) -> _Weights:
    (batch, heads, rows, _), keys = q.shape, k.shape[2]
    live, sequence, row = (x[:, :, block] for x in of_rows[:3])
    key, position = of_keys.place.mT, row
    if not p.top_left:
        position = row + (of_keys.lengths - of_rows.lengths)[:, :, sequence.flatten()]
    keep = live & of_keys.live.mT & (sequence == of_keys.sequence.mT)
    keep = keep if p.left is None else keep & (position - key <= p.left)
    keep = keep if p.reach is None else keep & (key - position <= p.reach)

    if p.documents is not None:
        at = position.clamp(0, max(keys - 1, 0)).expand(batch, 1, -1, 2)
        own = F.pad(p.documents, (0, 0, 0, 1))[:, None].expand(batch, -1, -1, -1).gather(2, at)
        keep = keep & (position >= 0) & (key >= own[..., :1]) & (key < own[..., 1:])

    scores = _grouped_product(q[:, :, block], k.mT) * p.softmax_scale
    capped = modified = None
    if p.mods is not None:
        indices = mods.indices(batch, heads, row, key)
        keep = keep & p.mods.keeps(indices)
        if modified := p.mods.modified(scores, indices, keep):
            scores = modified.result.expand(scores.shape).to(scores.dtype)
    if p.softcap is not None:
        capped = torch.tanh(scores / p.softcap)
        scores = p.softcap * capped
    if (slopes := p.alibi_slopes) is not None:
        if p.q_offsets is None:
            slopes = slopes[..., None, None]
        else:
            slopes = F.pad(slopes.expand(p.sequences, -1), (0, 0, 0, 1))
            slopes = slopes[sequence.flatten()].mT[..., None]
        scores = scores - slopes.to(scores.dtype) * (position - key).abs()
    if p.mask is not None:
        part = p.mask.expand(batch, heads, rows, keys)[:, :, block]
        if part.dtype == torch.bool:
            keep = keep & part
        else:
            scores = scores + part.to(scores.dtype)
    softmax, lse = _softmax(scores.where(keep, -math.inf), p.sinks)
    dropped = softmax
    if p.seeds is not None:
        seeds = p.seeds if p.q_offsets is None else F.pad(p.seeds, (0, 1))[sequence]
        stays = dropout.stays(seeds, heads, row, key, p.dropout_p)
        dropped = softmax * stays * dropout.rescale(p.dropout_p)
    return _Weights(softmax, dropped, lse.where(live, -math.inf), capped, modified)


def results(p: Params) -> list[Tensor]:
    """Those of the op."""
    unrounded, lse = unrounded_attention(p)
    out, lse = unrounded.to(p.q.dtype), lse.float()
    if not p.for_backward:
        return [out, lse] if p.return_lse else [out]
    # Of the statistics, the backward's formula asks only whether a row is empty.
    statistics = torch.stack([torch.zeros_like(lse), lse.detach()], 2)
    return [out, lse, statistics, remainders.of(unrounded, p.q.dtype)]


def unrounded_attention(p: Params) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, in float32 or wider."""
    q, k, v, known, factor = p.q, p.k, p.v, None, positions.nan_if_falling(p)
    if (table := p.page_table) is not None:
        known = _known(table, k).repeat_interleave(k.shape[2], 1)
        k, v = _unpaged(k, table), _unpaged(v, table)
    if p.k_scale is not None and p.v_scale is not None:
        k, v = (
            x.to(_widened(q).dtype) * s[:, None, None] for x, s in ((k, p.k_scale), (v, p.v_scale))
        )
    rows, keys = positions.of_queries(p), positions.of_keys(p, k)
    inputs, spoiled = ((q, rows), (k, keys), (v, keys)), None
    if known is not None:
        spoiled = _lacks_a_key(known, p, rows, keys) & rows.live
    elif p.q_offsets is not None:
        spoiled = positions.spoiled_sequences(*inputs)[rows.sequence]
    q, k, v = (_cleaned(_widened(x), own, p) for x, own in inputs)

    def attend(block: slice) -> tuple[Tensor, Tensor]:
        with without_autocast(q.device):
            weights = _weights(q, k, block, p, rows, keys)
            return _grouped_product(weights.dropped, v), weights.lse

    blocks = _row_blocks(q, k)
    # Or autograd would keep the scores of every block.
    if len(blocks) > 1 and _can_recompute(*leaves(p)):
        attend = functools.partial(
            checkpoint, attend, use_reentrant=False, preserve_rng_state=False
        )
    out, lse = (torch.cat(parts, 2) for parts in zip(*map(attend, blocks), strict=True))
    if spoiled is not None:
        out, lse = (x.masked_fill(spoiled, math.nan) for x in (out, lse))
    out, lse = out.where(rows.live, 0) if p.ragged else out, lse.squeeze(-1)
    return (out, lse) if factor is None else (out * factor, lse * factor)


def gradients(p: Params, d_out: Tensor, deltas: Tensor, groups: int) -> dict[str, Tensor]:
    """Those of q, k, v, and as "mask" a bias's or a mod's. Keys and values get `groups` heads.

    As in any formula computed in q's dtype, the weights and their gradients are rounded to it.
    """
    q, k, v, dtype, rows, keys = (
        p.q,
        p.k,
        p.v,
        p.q.dtype,
        positions.of_queries(p),
        positions.of_keys(p, p.k),
    )
    inputs = (q, rows), (k, keys), (v, keys), (d_out, rows), (deltas[..., None], rows)
    q, k, v, d_out, deltas = (_cleaned(_widened(x), own, p) for x, own in inputs)
    scale, mask = p.softmax_scale, p.mask
    found = {"q": torch.zeros_like(q)}
    found |= {n: x.new_zeros((x.shape[0], groups, *x.shape[2:])) for n, x in (("k", k), ("v", v))}
    if mask is not None and mask.is_floating_point():
        found["mask"] = q.new_zeros(mask.shape)
    if p.mods is not None:
        found["mask"] = p.mods.new_gradients(q)

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).to(q.dtype)

    with without_autocast(q.device):
        for block in _row_blocks(q, k):
            weights = _weights(q, k, block, p, rows, keys)
            d_scores = weights.dropped * _grouped_product(d_out[:, :, block], v.mT)
            d_scores -= weights.softmax * deltas[:, :, block]
            if p.mods is not None:
                d_scores = p.mods.chained(d_scores, weights.modified, found["mask"])
            elif (d_bias := found.get("mask")) is not None:
                part = d_bias if d_bias.shape[2] == 1 else d_bias[:, :, block]
                part += rounded(d_scores).sum_to_size(part.shape)
            if weights.capped is not None:
                d_scores *= 1 - weights.capped**2
            d_scores = rounded(d_scores)
            found["q"][:, :, block] = _grouped_product(d_scores, k) * scale
            found["k"] += _by_group(d_scores, groups).mT @ _by_group(q[:, :, block], groups) * scale
            dropped = _by_group(rounded(weights.dropped), groups)
            found["v"] += dropped.mT @ _by_group(d_out[:, :, block], groups)
    if (factor := positions.nan_if_falling(p)) is not None:
        spoiled = positions.spoiled_sequences(*inputs)
        for name, own in (("q", rows), ("k", keys), ("v", keys)):
            found[name].masked_fill_(spoiled[own.sequence], math.nan).mul_(factor)
    elif p.ragged:  # a NaN in what is live must not reach past it either
        for name, own in (("q", rows), ("k", keys), ("v", keys)):
            found[name].masked_fill_(~own.live, 0)
    return {name: x if name == "mask" else x.to(dtype) for name, x in found.items()}
