"""Importing this module registers `attn_implementation="vidrial"` with transformers."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from torch_vidrial.ops.attention.api import attention

NAME = "vidrial"
# Sparse models fold these into the mask only for "eager" and "sdpa".
_KEY_SELECTIONS = ("indices", "block_indices")


def _refusal(what: str, instead: str = "eager") -> ValueError:
    return ValueError(f'attn_implementation="{NAME}" does not support {what}: use "{instead}"')


def _descendants(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return children + [below for child in children for below in _descendants(child)]


_eager_only: dict[type, bool] = {}


@torch.compiler.assume_constant_result
def _is_eager_only(config_class: type) -> bool:
    if config_class not in _eager_only:
        models = [
            model
            for model in _descendants(PreTrainedModel)
            if getattr(model, "config_class", None) is config_class
        ]
        flags = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"
        fused = any(getattr(model, flag, False) for model in models for flag in flags)
        _eager_only[config_class] = bool(models) and not fused
    return _eager_only[config_class]


def _check_model(config: object) -> None:
    """transformers lets any model take a registered name.

    One that is written for eager attention alone would add our bool mask to its scores, or take
    the lack of a mask to mean that nothing is hidden.
    """
    if config is not None and _is_eager_only(type(config)):
        raise _refusal(f"the models of {type(config).__name__}, which take no fused attention")


def _check_options(options: dict[str, Any], mask: Tensor | None) -> None:
    if options.get("output_attentions"):
        raise _refusal("output_attentions=True, since it never forms the weights")
    for name in _KEY_SELECTIONS:
        if options.get(name) is not None:
            raise _refusal(f"sparse attention through `{name}`")
    offsets = options.get("cu_seq_lens_q")
    if mask is None and offsets is not None and len(offsets) > 2:
        raise ValueError(
            f'attn_implementation="{NAME}" does not read cu_seq_lens_q. To keep packed sequences '
            "apart, pass position_ids that restart, use_cache=False and no attention_mask."
        )


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return mask if bias is None else bias
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def mask_function(*args: Any, config: object = None, **kwargs: Any) -> Tensor | None:
    """SDPA's masks: bool, with causality and windows in them, or None where `is_causal` will do."""
    _check_model(config)
    return sdpa_mask(*args, config=config, **kwargs)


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
    _check_model(getattr(module, "config", None))
    _check_options(options, attention_mask)
    causal, window = False, None
    # A mask says it all. Only it knows where a cache's keys stand, and which tokens see ahead.
    if attention_mask is None:
        rows = query.shape[2]
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        if is_causal and rows > 1:
            if key.shape[2] < rows:
                raise _refusal("causal attention with more queries than keys and no mask", "sdpa")
            # Any further keys are the empty slots of a static cache in its prefill.
            causal, key, value = True, key[:, :, :rows], value[:, :, :rows]
            position_bias = None if position_bias is None else position_bias[..., :rows]
        if sliding_window is not None and sliding_window < max(rows, key.shape[2]):
            window = sliding_window - 1, 0 if is_causal else sliding_window - 1
    out = attention(
        query,
        key,
        value,
        causal=causal,
        window=window,
        mask=_with_bias(attention_mask, position_bias),
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=float(dropout),
    )
    return cast(Tensor, out).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attention_function)
# Without a mask function of the same name, transformers would pass no mask, and so no padding.
AttentionMaskInterface.register(NAME, mask_function)
