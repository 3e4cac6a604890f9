"""The attention op on PyTorch's own kernels: the fallback, and the peers of a sweep."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_vidrial import fallback
from torch_vidrial.ops.attention import reference

# Bound now, so that a model whose SDPA has been replaced with ours does not call us in a circle.
sdpa = torch.nn.functional.scaled_dot_product_attention
# Added to this, every score is rounded away, even in float64.
_SWAMPING = -1e30


def announce(q: Tensor, reason: str) -> None:
    """On the CPU, PyTorch is the implementation and no fallback."""
    if q.is_cuda:
        fallback.announce("vidrial::attention", reason)


def _causal_mask(q: Tensor, k: Tensor, top_left: bool) -> Tensor:
    rows, keys = q.shape[-2], k.shape[-2]
    position = torch.arange(rows, device=q.device)[:, None] + (0 if top_left else keys - rows)
    return torch.arange(keys, device=q.device) <= position


def _both(mask: Tensor | None, keep: Tensor) -> Tensor:
    if mask is None:
        return keep
    return mask & keep if mask.dtype == torch.bool else mask.where(keep, -math.inf)


def formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> list[Tensor]:
    out, lse = reference.attention(q, k, v, causal=causal, top_left=top_left, scale=scale)
    return [out, lse.float()] if return_lse else [out]


def masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    top_left: bool,
    scale: float | None,
) -> Tensor:
    """PyTorch's SDPA, but the formula for what its fused kernels lack or get wrong."""
    rows, keys = q.shape[2], k.shape[2]
    if (
        keys == 0
        or (causal and not top_left and rows > keys)
        or dropout_p == 1
        or (scale is not None and scale <= 0)
        or (mask is not None and mask.dtype not in (torch.bool, q.dtype))
    ):
        options: dict[str, Any] = {"mask": mask, "dropout_p": dropout_p, "scale": scale}
        return reference.attention(q, k, v, causal=causal, top_left=top_left, **options)[0]
    if causal and (mask is not None or (not top_left and rows != keys)):
        mask, causal = _both(mask, _causal_mask(q, k, top_left)), False
    grouping = {} if q.shape[1] == k.shape[1] else {"enable_gqa": True}
    if mask is None:
        return sdpa(q, k, v, None, dropout_p, causal, scale=scale, **grouping)

    # cuDNN is wrong on a row that the mask hides altogether, so it is never shown one.
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        mask = mask | empty
    else:
        top = mask.detach().amax(-1, keepdim=True)
        empty, swamped = top == -math.inf, top.float() < _SWAMPING
        q = q.masked_fill(swamped, 0)
        mask = mask.masked_fill(swamped & (mask == top), 0)
    return sdpa(q, k, v, mask, dropout_p, scale=scale, **grouping).masked_fill(empty, 0)


def fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> list[Tensor]:
    if return_lse:
        return formula(q, k, v, causal, top_left, scale, return_lse)
    return [masked(q, k, v, None, 0.0, causal, top_left, scale)]


def on_back_end(name: str) -> Callable[..., list[Tensor]]:
    def peer(*inputs: Any) -> list[Tensor]:
        with sdpa_kernel(getattr(SDPBackend, name)):
            return fused(*inputs)

    return peer
