"""The attention op on PyTorch's own kernels: the fallback, and the peers of a sweep."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_vidrial.ops.attention import reference

# Bound now, so that a model whose SDPA has been replaced with ours does not call us in a circle.
sdpa = torch.nn.functional.scaled_dot_product_attention


def causal_mask(q: Tensor, k: Tensor, top_left: bool) -> Tensor:
    rows, keys = q.shape[-2], k.shape[-2]
    position = torch.arange(rows, device=q.device)[:, None] + (0 if top_left else keys - rows)
    return torch.arange(keys, device=q.device) <= position


def no_lse(q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=torch.float32)


def formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    out, lse = reference.attention(q, k, v, causal=causal, top_left=top_left, scale=scale)
    return out, lse.float() if return_lse else no_lse(q)


def fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """PyTorch's SDPA, but the formula for what its fused kernels lack or get wrong."""
    rows, keys = q.shape[2], k.shape[2]
    shifted = causal and not top_left and rows != keys
    row_without_key = keys == 0 or (shifted and rows > keys)
    if return_lse or row_without_key or (scale is not None and scale <= 0):
        return formula(q, k, v, causal, top_left, scale, return_lse)
    mask = causal_mask(q, k, top_left) if shifted else None
    grouped = bool(q.shape[1] != k.shape[1])
    out = sdpa(q, k, v, mask, is_causal=causal and not shifted, scale=scale, enable_gqa=grouped)
    return out, no_lse(q)


def on_back_end(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    def peer(*inputs: Any) -> tuple[Tensor, Tensor]:
        with sdpa_kernel(getattr(SDPBackend, name)):
            return fused(*inputs)

    return peer
