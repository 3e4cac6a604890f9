"""What the two attention functions do to their arguments before the op gets them."""

import math

import torch
from torch import Tensor

from torch_vidrial.ops.attention import checks, dropout


def as_autocast_would(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Autocast does not cast for custom ops."""
    device_type = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return q, k, v
    dtype = torch.get_autocast_dtype(device_type)
    q, k, v = (
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)
    )
    return q, k, v


def with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.dim())] if x.dim() < rank else x


def mask_for_op(name: str, mask: Tensor, q: Tensor) -> Tensor:
    """With four dimensions, and a dtype that the kernels read."""
    checks.check_mask_type(name, mask, q)
    if mask.dtype not in checks.MASK_DTYPES and mask.dtype != q.dtype:
        # A finite value must stay finite, for -inf means something else, and keep its gradient.
        wide = mask.double()
        finite = wide.detach().clamp(min=torch.finfo(torch.float32).min) + (wide - wide.detach())
        mask = finite.where(wide != -math.inf, wide)
        mask = mask.to(torch.promote_types(q.dtype, torch.float32))
    return with_rank(mask, 4)


def seeds_for_op(q: Tensor, dropout_p: float) -> Tensor | None:
    if dropout_p == 0:
        return None
    checks.check_dropout(dropout_p)  # before the generator moves on
    return dropout.draw_seeds(q)
