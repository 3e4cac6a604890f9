"""Kernels whose configs go wrong in every way that the tuner must survive."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import torch_vidrial as tv

NONE, SLOW, WRONG, UNWRITTEN, OVERRUN, UNCOMPILABLE, TRAP, HANG = range(8)


@dataclass(frozen=True)
class Spec:
    pass


@dataclass(frozen=True)
class Tuning:
    flaw: int = tv.choices(SLOW, WRONG, UNWRITTEN, OVERRUN, UNCOMPILABLE, TRAP, HANG, NONE)


def launch(result, source, destination):
    size = source.shape[0]
    grid = lambda tuning, gpu: size // 128 + 1  # noqa: E731
    return tv.Call(result, Spec(), (source, destination), grid, {"size": size})


def options(*flaws):
    return {
        "header": Path(__file__).with_suffix(".cuh"),
        "struct": "AddOne",
        "tuning": Tuning,
        "valid": lambda spec, tuning, gpu: tuning.flaw in flaws,
        "example": lambda device, size=1000: (torch.randn(size, device=device),),
    }


def define_add_one(name, *flaws, **more):
    @tv.kernel(f"tests::{name}", reference=lambda x: x + 1, **options(*flaws) | more)
    def add_one(x: Tensor) -> tv.Call[Tensor]:
        result = torch.empty_like(x)
        return launch(result, x, result)

    return add_one


def define_add_one_in_place():
    def reference(x):
        x.add_(1)

    @tv.kernel("tests::add_one_", reference=reference, mutates=["x"], **options(SLOW, NONE))
    def add_one_(x: Tensor) -> tv.Call[None]:
        return launch(None, x, x)

    return add_one_


reckless = define_add_one("reckless", *range(8))
