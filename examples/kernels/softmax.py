"""Softmax over each row of a matrix. docs/tutorial.md explains it."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

import torch_vidrial as tv


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    capacity: int  # of a row: a power of two, so that most new widths compile nothing
    vector: int  # elements in one load


@dataclass(frozen=True)
class Tuning:
    lanes: int = tv.choices(128, 256, 512, 64, 32)  # threads in a row
    rows: int = tv.choices(1, 2, 4)  # in a block


def valid(spec: Spec, tuning: Tuning, gpu: tv.Target) -> bool:
    return spec.vector <= spec.capacity // tuning.lanes <= 64 and tuning.rows * tuning.lanes <= 512


@tv.kernel(
    "examples::softmax",
    header=Path(__file__).with_suffix(".cuh"),
    struct="Softmax",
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
    capacity = max(256, 1 << (cols - 1).bit_length())
    return tv.Call(
        result,
        Spec(x.dtype, capacity, vector=math.gcd(int(cols), 16 // x.element_size())),
        arguments=(x, result),
        grid=lambda tuning, gpu: math.ceil(rows / tuning.rows),
        sizes={"rows": rows},
    )
