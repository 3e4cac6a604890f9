"""A copy between matrices of any two layouts. It also shows an op that works in place."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import torch_vidrial as tv


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    transpose: bool
    write_vector: int
    read_vector: int


@dataclass(frozen=True)
class Tuning:
    tile: int = tv.choices(64, 128)
    threads: int = tv.choices(128, 256, 512)
    write_lanes: int = tv.choices(4, 8, 2)  # fewer meet fewer bank conflicts, but coalesce less


def valid(spec: Spec, tuning: Tuning, gpu: tv.Target) -> bool:
    rows_at_once = tuning.threads // tuning.write_lanes
    return rows_at_once <= tuning.tile and 8 * (16 // spec.dtype.itemsize) <= tuning.tile


def runs_down_columns(x: Tensor) -> bool:
    return bool(x.stride(0) < x.stride(1))


def widest_vector(x: Tensor) -> int:
    sizes = (16 // x.element_size(), x.shape[1], x.stride(0), x.storage_offset())
    return math.gcd(*map(int, sizes)) if x.stride(1) == 1 else 1


def reference(destination: Tensor, source: Tensor) -> None:
    destination.copy_(source)


def example(
    device: str, size: int = 8192, transpose: bool = True, dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, Tensor]:
    source = torch.randn(size, size, device=device).to(dtype)
    return torch.zeros_like(source), source.T if transpose else source


@tv.kernel(
    "examples::copy_",
    header=Path(__file__).with_suffix(".cuh"),
    struct="Copy",
    tuning=Tuning,
    valid=valid,
    reference=reference,
    mutates=["destination"],
    example=example,
)
def copy_(destination: Tensor, source: Tensor) -> tv.Call[None]:
    """`destination.copy_(source)`, for matrices that do not overlap."""
    if source.dim() != 2 or (destination.shape, destination.dtype) != (source.shape, source.dtype):
        raise ValueError("destination and source must be matrices of one shape and dtype")
    to, from_ = (x.T if runs_down_columns(x) else x for x in (destination, source))
    transpose = runs_down_columns(destination) != runs_down_columns(source)
    rows, cols = from_.shape
    return tv.Call(
        None,
        Spec(source.dtype, transpose, widest_vector(to), widest_vector(from_)),
        arguments=(to, from_),
        grid=lambda tuning, gpu: math.ceil(rows / tuning.tile) * math.ceil(cols / tuning.tile),
        sizes={"elements": source.numel()},
    )
