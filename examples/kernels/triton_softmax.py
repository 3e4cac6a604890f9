"""Softmax over each row of a matrix, with a body in Triton. docs/tutorial.md explains it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

import torch_vidrial as tv


@triton.jit
def softmax_rows(x, y, rows, cols, CAPACITY: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, CAPACITY)[None, :]
    at, inside = row * cols + col, (row < rows) & (col < cols)
    scores = tl.load(x + at, inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    tl.store(y + at, weights * (1 / tl.sum(weights, 1, keep_dims=True)), inside)


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    CAPACITY: int  # of a row: a power of two, so that most new widths compile nothing


@dataclass(frozen=True)
class Tuning:
    num_warps: int = tv.choices(4, 8, 16, 2, 1)
    ROWS: int = tv.choices(1, 2, 4)  # in a block


def valid(spec: Spec, tuning: Tuning, gpu: tv.Target) -> bool:
    return 8 <= tuning.ROWS * spec.CAPACITY // (32 * tuning.num_warps) <= 64  # values a thread


@tv.kernel(
    "examples::triton_softmax",
    body=softmax_rows,
    tuning=Tuning,
    valid=valid,
    reference=lambda x: torch.softmax(x, -1),
    example=lambda device, rows=16384, cols=4096: (torch.randn(rows, cols, device=device).half(),),
)
def softmax(x: torch.Tensor) -> tv.Call[torch.Tensor]:
    if x.dim() != 2:
        raise ValueError(f"x must be a matrix, but has shape {tuple(x.shape)}")
    rows, cols = x.shape
    result = x.new_empty(rows, cols)
    if cols > 32768 or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tv.Call(result, unsupported="it takes up to 32,768 columns of 16- or 32-bit floats")
    return tv.Call(
        result,
        Spec(x.dtype, CAPACITY=max(256, 1 << (cols - 1).bit_length())),
        arguments=(x.contiguous(), result, rows, cols),
        grid=lambda tuning, gpu: -(-rows // tuning.ROWS),
        sizes={"rows": rows},
    )
