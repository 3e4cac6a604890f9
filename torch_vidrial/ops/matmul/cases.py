"""Inputs for the command line, and the shapes that the shipped table is measured on."""

from typing import Any

import torch
from torch import Tensor


def example(
    device: str,
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    batch: int = 1,
    live_k: int | None = None,
    column_major_a: bool = False,
    column_major_b: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> tuple[Any, ...]:
    def matrices(rows: int, cols: int, column_major: bool) -> Tensor:
        if column_major:
            return matrices(cols, rows, False).mT
        return torch.randn(batch, rows, cols, device=device, dtype=dtype)

    live = None if live_k is None else torch.tensor(live_k, device=device)
    return matrices(m, k, column_major_a), matrices(k, n, column_major_b), None, None, live


_SHAPES = [
    # Large outputs, with a long K and a short one.
    (8192, 8192, 8192, 1),
    (4096, 4096, 4096, 1),
    (4096, 4096, 256, 1),
    (2048, 2048, 2048, 1),
    # Outputs that fill the GPU once or less, flat ones, and many small ones.
    (1024, 2048, 2048, 1),
    (1024, 1024, 256, 1),
    (256, 256, 256, 1),
    (128, 16384, 4096, 1),
    (16, 16384, 4096, 1),
    (16384, 128, 4096, 1),
    (256, 256, 256, 128),
    (64, 64, 256, 1024),
    # Those that are split along K.
    (1024, 1024, 4096, 1),
    (512, 512, 8192, 1),
    (256, 256, 1024, 1),
    (128, 4096, 4096, 1),
    (4096, 128, 4096, 1),
    (16, 4096, 8192, 1),
    (64, 128, 8192, 1),
]
CASES = [dict(zip(("m", "n", "k", "batch"), shape, strict=True)) for shape in _SHAPES]
