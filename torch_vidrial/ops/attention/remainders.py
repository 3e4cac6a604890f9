"""What rounding takes from the output, as csrc/vidrial/attention/remainder.cuh stores it."""

import torch
from torch import Tensor

_BITS_BELOW = {torch.bfloat16: 9, torch.float16: 6}


def shape(out: Tensor, dtype: torch.dtype) -> tuple[int, ...]:
    """It has no columns, unless the output's `dtype` has 16 bits."""
    return *out.shape[:-1], out.shape[-1] if dtype in _BITS_BELOW else 0


def of(unrounded: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in _BITS_BELOW:
        return unrounded.new_zeros(shape(unrounded, dtype), dtype=torch.int8)
    bits, shift = unrounded.detach().view(torch.int32), _BITS_BELOW[dtype]
    return ((bits + 2 ** (shift - 1)) >> shift).char().contiguous()


def restored(out: Tensor, remainder: Tensor) -> Tensor:
    """In float32 or wider, and detached."""
    out = out.detach()
    if out.dtype not in _BITS_BELOW:
        return out
    steps = remainder - (out.view(torch.int16).char() << 7)  # it wraps around
    if out.dtype == torch.float16:
        steps = steps.masked_fill(out == 0, 0)
    bits = out.float().view(torch.int32).add(steps, alpha=2 ** _BITS_BELOW[out.dtype])
    return bits.view(torch.float32)


def added(out: Tensor, remainder: Tensor, eps: float) -> Tensor:
    """With a gradient. `out` may have been widened from the dtype that has this `eps`."""
    dtype = next((x for x in _BITS_BELOW if torch.finfo(x).eps == eps), out.dtype)
    return out + (restored(out.to(dtype), remainder) - out.detach())
