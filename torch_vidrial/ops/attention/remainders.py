"""What rounding takes from the output, as csrc/vidrial/attention/remainder.cuh stores it.

`eps` is that of the output's dtype. Only those of 16 bits have a remainder other than zero.
"""

import torch
from torch import Tensor


def _step(eps: float) -> int:
    """A 128th of the output's last place, in a float32's last places."""
    return int(eps / 128 / torch.finfo(torch.float32).eps)


def of(unrounded: Tensor, dtype: torch.dtype) -> Tensor:
    step = _step(torch.finfo(dtype).eps)
    if not step:
        return unrounded.new_zeros(unrounded.shape, dtype=torch.int8)
    return ((unrounded.detach().view(torch.int32) + step // 2) // step).char().contiguous()


def restored(out: Tensor, remainder: Tensor, eps: float) -> Tensor:
    """In float32, or wider if `out` is."""
    step = _step(eps)
    if not step:
        return out
    bits = out.float().view(torch.int32)
    steps = remainder - (bits // step).char()  # it wraps around
    found = bits.add(steps, alpha=step).view(torch.float32).where(out != 0, 0)
    return found.to(torch.promote_types(out.dtype, torch.float32))
