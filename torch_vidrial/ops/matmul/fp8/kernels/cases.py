"""Inputs for the command line, and how the tuner judges a result."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.matmul.fp8.params import DualParams, GroupedParams, Params
from torch_vidrial.ops.matmul.fp8.scales import blocks_in
from torch_vidrial.tuning.accuracy import Bound

NO_FUNCTION: tuple[Any, ...] = "", [], [], []


def check(found: list[Tensor], exact: list[Tensor], p: Any) -> str | None:
    """The tensor cores' sums are short of float32, so such a result is held to float16's ulp."""
    (out,), (wide,) = found, exact
    dtype = torch.float16 if out.dtype == torch.float32 else out.dtype
    return Bound(wide, wide.to(out.dtype), dtype, 0).violation(out)


def operand(device: str, *shape: int, scaling: str, is_b: bool) -> tuple[Tensor, Tensor]:
    """K-major and random, with a scale by "tensor", "row" or "block". Products are near 1."""
    *batch, lines, depth = shape
    values = torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(64)
    by_block = blocks_in(lines) if is_b else lines, blocks_in(depth)
    grid = {"tensor": (1, 1), "row": (lines, 1), "block": by_block}[scaling]
    scale = (torch.rand(*batch, *grid, device=device) + 0.5) / (64 * max(depth, 1) ** 0.25)
    values = values.clamp_(-448, 448).to(torch.float8_e4m3fn)
    return (values.mT, scale.mT) if is_b else (values, scale)


def example(
    device: str,
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    scaling: str = "block",
    out_dtype: torch.dtype = torch.bfloat16,
    live_k: int | None = None,
) -> Params:
    a, a_scale = operand(device, m, k, scaling=scaling, is_b=False)
    b, b_scale = operand(device, n, k, scaling=scaling, is_b=True)
    live = None if live_k is None else torch.tensor(live_k, device=device)
    return Params(a, b, a_scale, b_scale, str(out_dtype), None, None, live, *NO_FUNCTION)


def dual_example(
    device: str,
    m: int = 4096,
    n: int = 14336,
    k: int = 4096,
    scaling: str = "block",
    activation: str = "silu",
    out_dtype: torch.dtype = torch.bfloat16,
) -> DualParams:
    a, b_gate, a_scale, gate_scale, *_ = example(device, m, n, k, scaling)
    b_up, up_scale = operand(device, n, k, scaling=scaling, is_b=True)
    scales = a_scale, gate_scale, up_scale
    return DualParams(a, b_gate, b_up, *scales, str(out_dtype), activation, *NO_FUNCTION)


def grouped_example(
    device: str,
    groups: int = 8,
    tokens: int = 8192,
    n: int = 4096,
    k: int = 4096,
    scaling: str = "block",
    out_dtype: torch.dtype = torch.bfloat16,
) -> GroupedParams:
    """Tokens through experts of (k, n). Groups vary by half."""
    ends = torch.arange(1, groups + 1, device=device) * tokens // groups
    ends[:-1] -= torch.randint(tokens // groups // 2 + 1, (groups - 1,), device=device)
    a, a_scale = operand(device, tokens, k, scaling=scaling, is_b=False)
    b, b_scale = operand(device, groups, n, k, scaling=scaling, is_b=True)
    return GroupedParams(a, b, a_scale, b_scale, str(out_dtype), ends.int())


CASES = [{"m": m, "scaling": x} for m in (4096, 512, 128, 16) for x in ("block", "row")]
DUAL_CASES = [{"m": m, "scaling": x} for m in (4096, 16) for x in ("block", "row")]
GROUPED_CASES = [{"tokens": n, "scaling": x} for n in (8192, 128) for x in ("block", "row")]
