"""Importing this package registers `attn_implementation="vidrial"` with transformers."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from torch_vidrial.integrations.transformers import documents, masks, models
from torch_vidrial.integrations.transformers.refusals import NAME, check_options, refusal
from torch_vidrial.ops.attention.api import attention, varlen_attention


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return mask if bias is None else bias
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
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
    mask, rows = attention_mask, query.shape[2]
    is_causal = models.is_causal(module, is_causal)
    if (filled := masks.causal_keys(mask)) is not None:
        mask, is_causal = None, True
        if filled.stop is not None:
            key, value = key[:, :, filled], value[:, :, filled]
            position_bias = None if position_bias is None else position_bias[..., filled]
    keys, causal, window = key.shape[2], False, None
    # A mask says it all. Only it knows where a cache's keys stand, and which tokens see ahead.
    if mask is None:
        if is_causal and rows > 1:
            if keys < rows:
                raise refusal("causal attention with more queries than keys and no mask")
            causal = True
        sliding_window = None if models.is_stock(type(module)) else sliding_window
        if sliding_window is not None and sliding_window < max(rows, keys):
            window = sliding_window - 1, 0 if is_causal else sliding_window - 1
    settings: dict[str, Any] = {
        "causal": causal,
        "window": window,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": float(dropout),
    }
    as_offsets = mask is None and position_bias is None and rows == keys
    apart = documents.separation(module, query, key, mask, is_causal, as_offsets, options)
    if apart is not None and as_offsets:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        packed = cast(Tensor, varlen_attention(q, k, v, apart, apart, **settings))
        return packed.unflatten(0, (-1, rows)).contiguous(), None
    mask = _with_bias(mask if apart is None else apart, position_bias)
    out = cast(Tensor, attention(query, key, value, mask=mask, **settings))
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attention_function)
# Without a mask function of the same name, transformers would pass no mask, and so no padding.
AttentionMaskInterface.register(NAME, masks.mask_function)
masking_utils._preprocess_mask_arguments = masks.with_documents(
    masking_utils._preprocess_mask_arguments
)
