"""Inputs for the command line."""

from typing import Any

import torch

from torch_vidrial.ops.nvfp4.reference import BLOCK

_ONE = 0x38  # in e4m3


def _weight(device: str, n: int, k: int) -> tuple[Any, ...]:
    codes = torch.randint(256, (n, k // 2), device=device, dtype=torch.uint8)
    scales = torch.randint(_ONE - 16, _ONE + 16, (n, k // BLOCK), device=device, dtype=torch.uint8)
    return codes, scales, torch.tensor(0.01, device=device)


def example(
    device: str, m: int = 1, n: int = 14336, k: int = 4096, dtype: torch.dtype = torch.bfloat16
) -> tuple[Any, ...]:
    return torch.randn(m, k, device=device, dtype=dtype), *_weight(device, n, k)


def quantize_example(
    device: str, n: int = 14336, k: int = 4096, dtype: torch.dtype = torch.bfloat16
) -> tuple[Any, ...]:
    return torch.randn(n, k, device=device, dtype=dtype), torch.tensor(0.002, device=device)


def dequantize_example(
    device: str, n: int = 14336, k: int = 4096, dtype: torch.dtype = torch.bfloat16
) -> tuple[Any, ...]:
    return *_weight(device, n, k), dtype


CASES = [{"m": m} for m in (8, 16, 32, 64, 128)]
