"""The attention op on PyTorch's own kernels: the fallback, and the peers of a sweep."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_vidrial._torch_compat import activation_memory_budget, sdpa
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.params import Params

# Added to this, every score is rounded away, even in float64.
_SWAMPING = -1e30


def _causal_mask(q: Tensor, k: Tensor, top_left: bool) -> Tensor:
    rows, keys = q.shape[-2], k.shape[-2]
    position = torch.arange(rows, device=q.device)[:, None] + (0 if top_left else keys - rows)
    return torch.arange(keys, device=q.device) <= position


def _both(mask: Tensor | None, keep: Tensor) -> Tensor:
    if mask is None:
        return keep
    return mask & keep if mask.dtype == torch.bool else mask.where(keep, -math.inf)


def _sdpa_is_right(p: Params) -> bool:
    return (
        p.uses_only("causal", "top_left", "scale", "mask", "dropout_p", "seeds", "precision")
        and p.k.shape[2] > 0
        and not (p.causal and not p.top_left and p.q.shape[2] > p.k.shape[2])
        and p.dropout_p < 1
        # Under a budget, torch.compile may recompute PyTorch's dropout with another mask.
        and (p.dropout_p == 0 or activation_memory_budget() == 1)
        and (p.scale is None or p.scale > 0)
        and (p.mask is None or p.mask.dtype in (torch.bool, p.q.dtype))
    )


def fused(p: Params) -> list[Tensor]:
    """PyTorch's SDPA, but the reference for what its fused kernels lack or get wrong."""
    if not _sdpa_is_right(p):
        return reference.results(p)
    q, k, v, causal, mask = p.q, p.k, p.v, p.causal, p.mask
    if causal and (mask is not None or (not p.top_left and q.shape[2] != k.shape[2])):
        mask, causal = _both(mask, _causal_mask(q, k, p.top_left)), False
    named: dict[str, Any] = {"scale": p.scale, "enable_gqa": bool(q.shape[1] != k.shape[1])}
    if mask is None:
        return [sdpa(q, k, v, None, p.dropout_p, causal, **named)]

    # cuDNN is wrong on a row that the mask hides altogether, so it is never shown one.
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        mask = mask | empty
    else:
        top = mask.detach().amax(-1, keepdim=True)
        empty, swamped = top == -math.inf, top.float() < _SWAMPING
        q = q.masked_fill(swamped, 0)
        mask = mask.masked_fill(swamped & (mask == top), 0)
    return [sdpa(q, k, v, mask, p.dropout_p, **named).masked_fill(empty, 0)]


def on_back_end(name: str) -> Callable[..., list[Tensor]]:
    def peer(p: Params) -> list[Tensor]:
        with sdpa_kernel(getattr(SDPBackend, name)):
            return fused(p)

    return peer
