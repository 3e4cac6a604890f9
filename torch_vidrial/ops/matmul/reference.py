"""The matrix product in plain PyTorch. It reads no size on the host."""

import torch
from torch import Tensor

from torch_vidrial.ops import autocast


def _zero_past(x: Tensor, rows: Tensor | None, cols: Tensor | None) -> Tensor:
    if rows is not None:
        x = x.where(torch.arange(x.shape[-2], device=x.device)[:, None] < rows[..., None, None], 0)
    if cols is not None:
        x = x.where(torch.arange(x.shape[-1], device=x.device) < cols[..., None, None], 0)
    return x


def matmul(
    a: Tensor, b: Tensor, m: Tensor | None = None, n: Tensor | None = None, k: Tensor | None = None
) -> Tensor:
    with autocast.disabled(a.device):
        return _zero_past(_zero_past(a, m, k) @ _zero_past(b, k, n), m, n)
