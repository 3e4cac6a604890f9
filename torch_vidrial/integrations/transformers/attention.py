"""The back end's attention function: from what a model passes to the op's parameters."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from torch_vidrial.integrations import standings
from torch_vidrial.integrations.transformers import continuous_batching, documents, models
from torch_vidrial.integrations.transformers.lazy_mask import LazyMask, built
from torch_vidrial.integrations.transformers.patterns import Pattern
from torch_vidrial.integrations.transformers.refusals import check_options, refusal
from torch_vidrial.ops.attention.api import mask_for_op
from torch_vidrial.ops.attention.dropout import seeds_for
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.runtime import reporting

_CAUSAL, _FULL = Pattern(causal=True), Pattern()


def attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None,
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
    given = {name: x for name, x in options.items() if x is not None}
    if given:
        check_options(module, given)
        if continuous_batching.is_paged(given):
            inputs = module, query, key, value, attention_mask, position_bias, options
            out = continuous_batching.attend(*inputs, scale=scaling, softcap=softcap, sinks=s_aux)
            return out, None
    (batch, _, rows, _), keys, mask = query.shape, key.shape[2], attention_mask
    # A mask says it all. Only it knows where a cache's keys stand, and which tokens see ahead.
    if mask is None:
        window = None if sliding_window is None or models.is_stock(type(module)) else sliding_window
        pattern = _implied(models.is_causal(module, is_causal), window, rows, keys)
        mask = LazyMask(pattern, batch, rows, keys, query.device)
    elif isinstance(mask, LazyMask) and mask.shape != (batch, 1, rows, keys):
        mask = mask.dense()  # it may yet broadcast
    if "position_ids" in given or "cu_seq_lens_q" in given:
        mask = documents.kept_apart(module, query, key, mask, is_causal, given)

    if standings.may_lose(query, value):
        masked = isinstance(mask, Tensor) or _needs_a_mask(mask)
        sdpa_can = softcap is None and s_aux is None and models.takes_sdpa(module)
        if sdpa_can and (reason := standings.reason_to_leave(query, key, value, masked, dropout)):
            reporting.explain_sdpa(reason)
            causal = isinstance(mask, LazyMask) and mask.pattern.causal
            dense = built(mask) if masked else None
            return sdpa_attention_forward(
                module, query, key, value, dense, dropout, scaling, causal, position_bias
            )
        if masked and standings.unsupported(query, value):
            mask = built(mask)  # the fallback's fused kernels take no pattern
    out = _attend(query, key, value, mask, position_bias, scaling, softcap, s_aux, float(dropout))
    return out.transpose(1, 2).contiguous(), None


def _implied(is_causal: bool, window: int | None, rows: int, keys: int) -> Pattern:
    """What the lack of a mask stands for."""
    if is_causal and keys < rows and rows > 1:
        raise refusal("causal attention with more queries than keys and no mask")
    if window is None or window >= max(rows, keys):
        return _CAUSAL if is_causal and rows > 1 else _FULL
    return Pattern(bool(is_causal), window - 1, None if is_causal else window - 1)


def _needs_a_mask(mask: LazyMask) -> bool:
    pattern, (_, _, rows, keys) = mask.pattern, mask.shape
    aligned = not pattern.causal or (rows == keys and pattern.filled is None)
    return not (pattern.is_causal_at_most and aligned)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | LazyMask, bias: Tensor | None,
    scale: float | None, softcap: float | None, sinks: Tensor | None, dropout_p: float,
) -> Tensor:  # fmt: skip
    pattern = mask.pattern if isinstance(mask, LazyMask) else Pattern(live=mask)
    causal, left, right, filled, lengths, added, found, _ = pattern
    if filled is not None:
        k, v = k[:, :, :filled], v[:, :, :filled]
        bias = None if bias is None else bias[..., :filled]
    if bias is not None:
        added = _with_bias(added, bias)
    batch = sequences = q.shape[0]
    offsets = bounds = None
    if found is not None:
        if (
            found.offsets is None
            or added is not None
            or lengths is not None
            or q.shape[2] != k.shape[2]
        ):
            bounds = found.bounds
        else:
            offsets, sequences = found.offsets, found.offsets.shape[0] - 1
            q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
    p = Params(
        q, k, v, causal, scale=scale, mask=None if added is None else mask_for_op(added, q),
        left=left, right=right, softcap=softcap, sinks=sinks, dropout_p=dropout_p,
        seeds=seeds_for(q, dropout_p, sequences), kv_lengths=lengths, q_offsets=offsets,
        kv_offsets=offsets, documents=bounds,
    )  # fmt: skip
    out: Tensor = op.dispatch(op.autocast(p))[0]
    return out if offsets is None else out.squeeze(0).unflatten(1, (batch, -1)).transpose(0, 1)
