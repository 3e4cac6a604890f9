"""Inputs for the command line, and the shapes that the shipped table is measured on."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.attention.kernels import TABLE_HEAD_SIZES


def example(
    device: str,
    batch: int = 4,
    heads: int = 16,
    length: int = 4096,
    head_size: int = 128,
    causal: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    keys: int | None = None,
    key_heads: int | None = None,
    value_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Random inputs, laid out (batch, length, heads, head size) as models have them."""

    def tensor(heads: int, length: int, size: int) -> Tensor:
        return torch.randn(batch, length, heads, size, device=device, dtype=dtype).transpose(1, 2)

    q = tensor(heads, length, head_size)
    k = tensor(key_heads or heads, keys or length, head_size)
    v = tensor(key_heads or heads, keys or length, value_size or head_size)
    return q, k, v, causal


TABLE_CASES: list[dict[str, Any]] = [
    {"head_size": size, "causal": causal, "length": length, "batch": batch, "heads": 2048 // size}
    for size in TABLE_HEAD_SIZES
    for causal in (False, True)
    # Too little to fill the GPU, two ways to fill it about once, and three with 16,384 tokens.
    for batch, length in ((1, 256), (4, 256), (1, 1024), (32, 512), (8, 2048), (2, 8192))
]
