"""The attention op on PyTorch's own kernels: the fallback, and the peers of a sweep."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_vidrial import fallback, jit
from torch_vidrial.ops.attention import reference, remainders
from torch_vidrial.ops.attention.options import Options

# Not by its public name, which may hold our patch or another library's.
sdpa = torch._C._nn.scaled_dot_product_attention
# Added to this, every score is rounded away, even in float64.
_SWAMPING = -1e30
_END = len(Options._fields) + 1


def announce(q: Tensor, reason: str) -> None:
    """On the CPU, PyTorch is the implementation and no fallback."""
    if jit.on_gpu(q):
        fallback.announce("vidrial::attention", reason)


def _causal_mask(q: Tensor, k: Tensor, top_left: bool) -> Tensor:
    rows, keys = q.shape[-2], k.shape[-2]
    position = torch.arange(rows, device=q.device)[:, None] + (0 if top_left else keys - rows)
    return torch.arange(keys, device=q.device) <= position


def _both(mask: Tensor | None, keep: Tensor) -> Tensor:
    if mask is None:
        return keep
    return mask & keep if mask.dtype == torch.bool else mask.where(keep, -math.inf)


def options_among(inputs: tuple[Any, ...]) -> tuple[Options, int]:
    """From the op's arguments after q, k and v: its options, and how many results it has."""
    return_lse, for_backward = any(inputs[3:4]), any(inputs[_END:])
    return Options(*inputs[:3], *inputs[4:_END]), 4 if for_backward else 1 + return_lse


def formula(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    options, results = options_among(rest)
    unrounded, lse = reference.unrounded_attention(q, k, v, options)
    out, lse = unrounded.to(q.dtype), lse.float()
    if results <= 2:
        return [out, lse][:results]
    # Of the statistics, the backward's formula asks only whether a row is empty.
    statistics = torch.stack([torch.zeros_like(lse), lse.detach()], 2)
    return [out, lse, statistics, remainders.of(unrounded, q.dtype)]


def _sdpa_is_right(q: Tensor, k: Tensor, options: Options) -> bool:
    causal, top_left, scale, mask, left, right, softcap, sinks, dropout_p = options[:9]
    return (
        not options.ragged
        and all(x is None for x in (left, right, softcap, sinks))
        and k.shape[2] > 0
        and not (causal and not top_left and q.shape[2] > k.shape[2])
        and dropout_p < 1
        # Under a budget, torch.compile may recompute PyTorch's dropout with another mask.
        and (dropout_p == 0 or functorch_config.activation_memory_budget == 1)
        and (scale is None or scale > 0)
        and (mask is None or mask.dtype in (torch.bool, q.dtype))
    )


def fused(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    """PyTorch's SDPA, but the formula for what its fused kernels lack or get wrong."""
    options, results = options_among(rest)
    if results > 1 or not _sdpa_is_right(q, k, options):
        return formula(q, k, v, *rest)
    causal, mask = options.causal, options.mask
    if causal and (mask is not None or (not options.top_left and q.shape[2] != k.shape[2])):
        mask, causal = _both(mask, _causal_mask(q, k, options.top_left)), False
    named: dict[str, Any] = {"scale": options.scale, "enable_gqa": bool(q.shape[1] != k.shape[1])}
    if mask is None:
        return [sdpa(q, k, v, None, options.dropout_p, causal, **named)]

    # cuDNN is wrong on a row that the mask hides altogether, so it is never shown one.
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        mask = mask | empty
    else:
        top = mask.detach().amax(-1, keepdim=True)
        empty, swamped = top == -math.inf, top.float() < _SWAMPING
        q = q.masked_fill(swamped, 0)
        mask = mask.masked_fill(swamped & (mask == top), 0)
    return [sdpa(q, k, v, mask, options.dropout_p, **named).masked_fill(empty, 0)]


def on_back_end(name: str) -> Callable[..., list[Tensor]]:
    def peer(*inputs: Any) -> list[Tensor]:
        with sdpa_kernel(getattr(SDPBackend, name)):
            return fused(*inputs)

    return peer
