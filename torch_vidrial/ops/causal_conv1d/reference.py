"""The causal convolution in plain PyTorch. It sums in float32 or wider."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.causal_conv1d.params import Params, UpdateParams


def reaches(offsets: Tensor, length: int) -> Tensor:
    """How many tokens of its sequence each token sees, itself included: 0 outside them all."""
    offsets, tokens = offsets.long().clamp(0, length), torch.arange(length, device=offsets.device)
    following = torch.searchsorted(offsets, tokens, right=True)
    inside = (following > 0) & (following < offsets.shape[0])
    return (tokens + 1 - offsets[following - 1]).where(inside, 0)


def stored_reaches(offsets: Tensor, x: Tensor) -> Tensor:
    """As the kernels keep them, in 16 bits."""
    return reaches(offsets, x.shape[2]).clamp_max(32767).to(torch.int16)


def _convolved(p: Params | UpdateParams, padded: Tensor, reach: Tensor | None = None) -> Tensor:
    """`padded` has width - 1 tokens ahead of those of x."""
    wide = torch.promote_types(torch.promote_types(p.x.dtype, p.weight.dtype), torch.float32)
    padded, weight, (width, length) = (
        padded.to(wide),
        p.weight.to(wide),
        (p.weight.shape[1], p.x.shape[2]),
    )
    sums = padded.new_zeros(()) if p.bias is None else p.bias.to(wide)[:, None]
    for tap in range(width):
        seen = padded[..., tap : tap + length]
        seen = seen if reach is None else seen.where(width - tap <= reach, 0)
        sums = sums + weight[:, tap, None] * seen
    return F.silu(sums) if p.activation else sums


def causal_conv1d(p: Params) -> Tensor:
    padded, length = F.pad(p.x, (p.weight.shape[1] - 1, 0)), p.x.shape[2]
    if p.cu_seqlens is None:
        return _convolved(p, padded).to(p.x.dtype)
    valid = live_sizes.nan_if_falling("cu_seqlens", p.cu_seqlens, length)
    reach = reaches(p.cu_seqlens, length)
    return (_convolved(p, padded * valid, reach).where(reach > 0, 0) * valid).to(p.x.dtype)


def update(p: UpdateParams) -> Tensor:
    """Updates `conv_state`, and gives the output."""
    states, (batch, channels, length) = p.conv_state, p.x.shape
    (count, _, size), device = states.shape, p.x.device
    rows = torch.arange(batch, device=device)
    slots = rows if p.conv_state_indices is None else p.conv_state_indices.long()
    # Slots that do not exist read and write a spare one.
    exists, spared = (slots >= 0) & (slots < count), F.pad(states, (0, 0, 0, 0, 0, 1))
    used = slots.where(exists, count)

    def oldest_first(added: int) -> Tensor:
        places = torch.arange(size, device=device)
        if p.cache_seqlens is not None:
            places = (places + p.cache_seqlens[:, None, None].long() + added) % max(size, 1)
        return places.expand(batch, channels, size)

    tokens = torch.cat([spared[used].gather(2, oldest_first(0)), p.x], 2)
    newest = tokens[..., length:].to(states.dtype)
    spared[used] = torch.empty_like(newest).scatter(2, oldest_first(length), newest)
    states.copy_(spared[:count])
    out = _convolved(p, tokens[..., size + 1 - p.weight.shape[1] :])
    otherwise = torch.where(slots < 0, 0.0, math.nan)
    return out.where(exists[:, None, None], otherwise[:, None, None]).to(p.x.dtype)
