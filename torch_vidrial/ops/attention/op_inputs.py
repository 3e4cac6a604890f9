"""What the attention functions do to their arguments before the op gets them."""

import math

import torch
from torch import Tensor

from torch_vidrial.ops.attention import checks, dropout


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


def seeds_for_op(q: Tensor, dropout_p: float, sequences: int | None = None) -> Tensor | None:
    if dropout_p == 0:
        return None
    checks.check_dropout(dropout_p)  # before the generator moves on
    return dropout.draw_seeds(q, sequences)
