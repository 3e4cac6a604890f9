"""RMSNorm over each row of a matrix, with its backward pass as a second kernel."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_vidrial as tv

HEADER = Path(__file__).with_suffix(".cuh")
SHARES = 528  # of the weight's gradient: one for each block, four blocks for each of Hopper's SMs


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    capacity: int
    vector: int


@dataclass(frozen=True)
class Tuning:
    threads: int = tv.choices(256, 512, 128, 64, 32)
    rows: int = tv.choices(1, 2, 4)  # loaded together, to keep enough bytes in flight


def valid(spec: Spec, tuning: Tuning, gpu: tv.Target) -> bool:
    elements = spec.capacity // tuning.threads
    return spec.vector <= elements <= 32 and elements * tuning.rows <= 64


def plan(result: Any, x: Tensor, weight: Tensor, arguments: tuple[Any, ...], grid: Any) -> Any:
    if x.dim() != 2 or weight.shape != x.shape[1:] or weight.dtype != x.dtype:
        raise ValueError("x must be a matrix, and weight must have its dtype and its last size")
    rows, cols = x.shape
    if cols > 16384 or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tv.Call(result, unsupported="it takes up to 16,384 columns of 16- or 32-bit floats")
    capacity = max(256, 1 << (cols - 1).bit_length())
    spec = Spec(x.dtype, capacity, math.gcd(int(cols), 16 // x.element_size()))
    return tv.Call(result, spec, arguments, grid, sizes={"rows": rows})


def example(device: str, rows: int = 32768, cols: int = 4096) -> tuple[Tensor, Tensor, float]:
    x = torch.randn(rows, cols, device=device, dtype=torch.bfloat16)
    return x, torch.randn(cols, device=device, dtype=x.dtype), 1e-6


def backward_example(device: str, rows: int = 32768, cols: int = 4096) -> tuple[Any, ...]:
    x, weight, eps = example(device, rows, cols)
    return torch.randn_like(x), x, weight, eps


def backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    grad, x, weight = (t.to(torch.promote_types(x.dtype, torch.float32)) for t in (grad, x, weight))
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    unit, weighted = x * scale, grad * weight
    x_grad = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale
    terms = torch.nn.functional.pad(grad * unit, (0, 0, 0, -x.shape[0] % SHARES))
    return x_grad, terms.unflatten(0, (terms.shape[0] // SHARES, SHARES)).sum(0)


@tv.kernel(
    "examples::rms_norm_backward",
    header=HEADER,
    struct="RmsNormBackward",
    tuning=Tuning,
    valid=valid,
    reference=backward_reference,
    example=backward_example,
)
def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tv.Call[tuple[Tensor, Tensor]]:
    """The gradient of x, and the shares that add up to the gradient of weight."""
    if (grad.shape, grad.dtype) != (x.shape, x.dtype):
        raise ValueError("grad must have the shape and the dtype of x")
    wide = torch.promote_types(x.dtype, torch.float32)
    result = x.new_empty(x.shape), x.new_empty((SHARES, x.shape[-1]), dtype=wide)
    return plan(result, x, weight, (x, weight, grad, *result, eps), lambda tuning, gpu: SHARES)


def save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[2]


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x_grad, shares = rms_norm_backward(grad, *ctx.saved_tensors, ctx.eps)
    return x_grad, shares.sum(0).to(grad.dtype), None


@tv.kernel(
    "examples::rms_norm",
    header=HEADER,
    struct="RmsNorm",
    tuning=Tuning,
    valid=valid,
    reference=lambda x, weight, eps: torch.rms_norm(x, weight.shape, weight, eps),
    backward=backward,
    setup_context=save_inputs,
    example=example,
)
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> tv.Call[Tensor]:
    result = x.new_empty(x.shape)
    arguments = (x, weight, result, eps)
    return plan(result, x, weight, arguments, lambda tuning, gpu: math.ceil(len(x) / tuning.rows))
