"""Inputs for the command line."""

import functools
from typing import Any

import torch

from torch_vidrial.ops.matmul import activations
from torch_vidrial.ops.nvfp4 import reference
from torch_vidrial.ops.nvfp4.params import BLOCK, ExpandParams, Product, Weight

_ONE = 0x38  # in e4m3


def _weight(device: str, n: int, k: int, *batch: int) -> Weight:
    options: dict[str, Any] = {"device": device, "dtype": torch.uint8}
    codes = torch.randint(256, (*batch, n, k // 2), **options)
    scales = torch.randint(_ONE - 16, _ONE + 16, (*batch, n, k // BLOCK), **options)
    return codes, scales, (1 + torch.rand(batch, device=device)) / 200


def example(
    device: str,
    m: int = 1,
    n: int = 14336,
    k: int = 4096,
    dtype: torch.dtype = torch.bfloat16,
    experts: int = 0,
    dual: bool = False,
    bias: bool = False,
    float_output: bool = False,
) -> Product:
    """With `experts` it is grouped, and each has `m` rows, give or take a half."""
    batch, offs = (experts,) if experts else (), None
    if experts:
        offs = torch.arange(1, experts + 1, device=device) * m
        offs[:-1] -= torch.randint(m // 2 + 1, (experts - 1,), device=device)
    return Product(
        torch.randn(m * max(experts, 1), k, device=device, dtype=dtype),
        tuple(_weight(device, n, k, *batch) for _ in range(1 + dual)),
        offs=offs,
        bias=torch.randn(*batch, n, device=device, dtype=dtype) if bias else None,
        float_output=float_output,
        activation=activations.traced("silu") if dual else None,
    )


@functools.wraps(example)
def expanded_example(device: str, **case: Any) -> tuple[Any, ...]:
    p = example(device, case.pop("m", 4096), **case)
    expanded = [reference.expand(ExpandParams(*x[:2])).to(p.a.dtype) for x in p.weights]
    return p, expanded, p.new_result().zero_()


def expand_example(
    device: str, n: int = 14336, k: int = 4096, dtype: torch.dtype = torch.bfloat16
) -> ExpandParams:
    return ExpandParams(*_weight(device, n, k)[:2], dtype == torch.float16)


def quantize_example(
    device: str, n: int = 14336, k: int = 4096, dtype: torch.dtype = torch.bfloat16
) -> tuple[Any, ...]:
    return torch.randn(n, k, device=device, dtype=dtype), torch.tensor(0.002, device=device)


def dequantize_example(
    device: str, n: int = 14336, k: int = 4096, dtype: torch.dtype = torch.bfloat16
) -> tuple[Any, ...]:
    return *_weight(device, n, k), dtype


CASES = [{"m": m} for m in (8, 16, 32, 64, 128)]
