"""The back end's attention function: from what a model passes to the op's parameters."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from torch_vidrial import _torch_compat, jit
from torch_vidrial.integrations import standings
from torch_vidrial.integrations.transformers import continuous_batching, documents, models
from torch_vidrial.integrations.transformers.lazy_mask import LazyMask
from torch_vidrial.integrations.transformers.patterns import Pattern
from torch_vidrial.integrations.transformers.refusals import check_options, refusal
from torch_vidrial.ops.attention.api import mask_for_op
from torch_vidrial.ops.attention.dropout import seeds_for
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.attention.kernels.variants import unsupported_tensors
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.runtime import reporting

Mask = Tensor | LazyMask | None


def attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, L, D), with the key heads unrepeated, and returns (B, L, H, D)."""
    check_options(module, options)
    if continuous_batching.is_paged(options):
        inputs = module, query, key, value, attention_mask, position_bias, options
        out = continuous_batching.attend(*inputs, scale=scaling, softcap=softcap, sinks=s_aux)
        return out, None
    (batch, _, rows, _), keys = query.shape, key.shape[2]
    mask, is_causal = attention_mask, models.is_causal(module, is_causal)
    # A mask says it all. Only it knows where a cache's keys stand, and which tokens see ahead.
    if mask is None:
        window = None if sliding_window is None or models.is_stock(type(module)) else sliding_window
        mask = LazyMask(_implied(is_causal, window, rows, keys), batch, rows, keys, query.device)
    elif isinstance(mask, LazyMask) and mask.shape != (batch, 1, rows, keys):
        mask = mask.dense()  # it may yet broadcast
    mask = documents.kept_apart(module, query, key, mask, is_causal, options)

    p = op.autocast(
        Params(
            query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, dropout_p=float(dropout)
        )
    )
    if jit.on_gpu(query):
        sdpa_mask_needed = isinstance(mask, Tensor) or _needs_a_mask(mask)
        reason = standings.reason_to_leave(p.q, p.k, p.v, sdpa_mask_needed, dropout)
        if reason and softcap is None and s_aux is None and models.takes_sdpa(module):
            causal = isinstance(mask, LazyMask) and mask.pattern.causal
            if isinstance(mask, LazyMask):
                mask = mask.dense() if sdpa_mask_needed else None
            bias = {} if position_bias is None else {"position_bias": position_bias}
            reporting.explain_sdpa(reason)
            return sdpa_attention_forward(
                module, query, key, value, mask, dropout, scaling, causal, **bias
            )
        # The fallback's fused kernels know no pattern.
        if isinstance(mask, LazyMask) and sdpa_mask_needed and _falls_back(p):
            mask = mask.dense()
    return _attend(p, mask, position_bias).transpose(1, 2).contiguous(), None


def _implied(is_causal: bool, window: int | None, rows: int, keys: int) -> Pattern:
    """What the lack of a mask stands for."""
    if is_causal and keys < rows and rows > 1:
        raise refusal("causal attention with more queries than keys and no mask")
    if window is None or window >= max(rows, keys):
        return Pattern(bool(is_causal and rows > 1))
    return Pattern(bool(is_causal), window - 1, None if is_causal else window - 1)


def _needs_a_mask(mask: LazyMask) -> bool:
    pattern, (_, _, rows, keys) = mask.pattern, mask.shape
    aligned = not pattern.causal or (rows == keys and pattern.filled is None)
    return not (pattern.is_causal_at_most and aligned)


@_torch_compat.constant_under_compile
def _lacks_kernels(device: int) -> bool:
    return forward.device_gap(device) is not None


def _falls_back(p: Params) -> bool:
    return unsupported_tensors(p) is not None or _lacks_kernels(standings.device_of(p.q))


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return mask if bias is None else bias
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def _attend(p: Params, mask: Tensor | LazyMask, bias: Tensor | None) -> Tensor:
    (q, k, v), batch = p[:3], p.q.shape[0]
    pattern = mask.pattern if isinstance(mask, LazyMask) else Pattern(live=mask)
    if (filled := pattern.filled) is not None:
        k, v = k[:, :, :filled], v[:, :, :filled]
        bias = None if bias is None else bias[..., :filled]
    added = _with_bias(pattern.live, bias)
    offsets = bounds = None
    if pattern.documents is not None:
        if added is None and pattern.lengths is None and q.shape[2] == k.shape[2]:
            offsets = pattern.documents.offsets
        bounds = pattern.documents.bounds if offsets is None else None
    if offsets is not None and batch > 1:
        q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
    sequences = batch if offsets is None else offsets.shape[0] - 1
    p = Params(
        q, k, v, pattern.causal, scale=p.scale, left=pattern.left, right=pattern.right,
        mask=None if added is None else mask_for_op(added, q), softcap=p.softcap, sinks=p.sinks,
        dropout_p=p.dropout_p, seeds=seeds_for(q, p.dropout_p, sequences),
        kv_lengths=pattern.lengths, q_offsets=offsets, kv_offsets=offsets, documents=bounds,
    )  # fmt: skip
    out: Tensor = op.dispatch(p)[0]
    if offsets is not None and batch > 1:
        return out.squeeze(0).unflatten(1, (batch, -1)).transpose(0, 1)
    return out
