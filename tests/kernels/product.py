"""One tile of a matrix product, to test the core's primitives apart from attention."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import torch_vidrial as tv


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    n: int
    depth: int
    transposed_a: bool
    transposed_b: bool
    withheld: int  # tiles that the producer never sends


@dataclass(frozen=True)
class Tuning:
    a_in_registers: bool = tv.choices(False, True)


@tv.kernel(
    "tests::product",
    header=Path(__file__).with_suffix(".cuh"),
    struct="Product",
    tuning=Tuning,
    reference=lambda a, b, *rest: a.double() @ b.double().T,
)
def product(a: Tensor, b: Tensor, depth: int = 64, withheld: int = 0) -> tv.Call[Tensor]:
    result = a.new_empty(len(a), len(b), dtype=torch.float32)
    transposed = [x.stride(1) != 1 for x in (a, b)]
    operands = [x.T if turn else x for x, turn in zip((a, b), transposed, strict=True)]
    spec = Spec(a.dtype, len(b), depth, *transposed, withheld)
    return tv.Call(result, spec, (*operands, result, -(-a.shape[1] // depth)))
