"""`tv.attention` and `tv.varlen_attention`."""

import math

import torch
from torch import Tensor

from torch_vidrial.ops.attention import dropout
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import MASK_DTYPES, Params, check_offsets
from torch_vidrial.ops.built_in import E4M3


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    return_lse: bool = False,
    alibi_slopes: Tensor | None = None,
    precision: str | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over (batch, heads, length, head size) tensors with any strides.

    Key and value may have fewer heads than query. `causal` aligns the last query with the last key.
    With `return_lse`, the float32 log-sum-exp of each row is returned too. docs/attention.md
    describes the other arguments.
    """
    left, right = window_sides(window)
    p = Params(
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        return_lse=return_lse,
        mask=None if mask is None else mask_for_op(mask, q),
        left=left,
        right=right,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout_p,
        seeds=dropout.seeds_for(q, dropout_p),
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        page_table=page_table,
        alibi_slopes=slopes_for_op(alibi_slopes),
        precision=precision,
        k_scale=_by_head(k_scale),
        v_scale=_by_head(v_scale),
    )
    result: list[Tensor] = op.dispatch(_autocast(p))
    return (result[0], result[1]) if return_lse else result[0]


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    alibi_slopes: Tensor | None = None,
    precision: str | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of the sequences that are packed into (tokens, heads, head size).

    Sequence i has the queries from `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`, and its keys
    likewise. The offsets are never read on the host. The log-sum-exp is (heads, tokens).
    """
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(
            "query, key and value must be (tokens, heads, head size), but have shapes "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    sequences = check_offsets({"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}, q)
    left, right = window_sides(window)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    p = Params(
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        return_lse=return_lse,
        left=left,
        right=right,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout_p,
        seeds=dropout.seeds_for(q, dropout_p, sequences),
        q_offsets=cu_seqlens_q,
        kv_offsets=cu_seqlens_k,
        alibi_slopes=slopes_for_op(alibi_slopes),
        precision=precision,
        k_scale=_by_head(k_scale),
        v_scale=_by_head(v_scale),
    )
    out, *lse = op.dispatch(_autocast(p))
    # Unlike indexing, `squeeze` has a gradient that copies nothing.
    packed: Tensor = out.squeeze(0).transpose(0, 1)
    return (packed, lse[0].squeeze(0)) if return_lse else packed


def _autocast(p: Params) -> Params:
    """An FP8 cache means nothing without its scales, and so stays as it is."""
    if E4M3 in (getattr(p.k, "dtype", None), getattr(p.v, "dtype", None)):
        return p._replace(q=op.autocast(Params(p.q, p.q, p.q)).q)
    return op.autocast(p)


def window_sides(window: tuple[int | None, int | None] | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be (left, right), not {window!r}")
    return window[0], window[1]


def with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.dim())] if x.dim() < rank else x


def _by_head(scale: Tensor | None) -> Tensor | None:
    return with_rank(scale, 1) if isinstance(scale, Tensor) else scale


def slopes_for_op(slopes: Tensor | None) -> Tensor | None:
    if not isinstance(slopes, Tensor):
        return slopes
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient: detach it, or pass the bias as a mask")
    return with_rank(slopes, 2)


def mask_for_op(mask: Tensor, q: Tensor) -> Tensor:
    """With four dimensions, and a dtype that the kernels read."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, not {type(mask).__name__}")
    if mask.dtype not in MASK_DTYPES and mask.dtype != q.dtype and mask.is_floating_point():
        # A finite value must stay finite, for -inf means something else, and keep its gradient.
        wide = mask.double()
        finite = wide.detach().clamp(min=torch.finfo(torch.float32).min) + (wide - wide.detach())
        mask = finite.where(wide != -math.inf, wide)
        mask = mask.to(torch.promote_types(q.dtype, torch.float32))
    return with_rank(mask, 4)
