"""FP8 operands together with what they stand for, worked out apart from the product's own code."""

from typing import NamedTuple

import torch
from torch import Tensor

import torch_vidrial as tv

E4M3 = torch.float8_e4m3fn


class Operand(NamedTuple):
    values: Tensor
    scale: Tensor
    exact: Tensor  # in float64


def _operand(device, shape, block):
    values = (torch.randn(shape, device=device) * 64).clamp(-448, 448).to(E4M3)
    sizes = zip(shape[-2:], block, strict=True)
    down, across = (torch.arange(n, device=device) // (each or max(n, 1)) for n, each in sizes)
    grid = (-(-n // each) if each else 1 for n, each in zip(shape[-2:], block, strict=True))
    scale = 2 ** (2 * torch.rand(*shape[:-2], *grid, device=device) - 9)
    return Operand(values, scale, values.double() * scale[..., down[:, None], across])


def left(device, *shape, by):
    return _operand(device, shape, {"tensor": (0, 0), "row": (1, 0), "block": (1, 128)}[by])


def right(device, *shape, by, column_major=True):
    x = _operand(device, shape, {"tensor": (0, 0), "row": (0, 1), "block": (128, 128)}[by])
    return x._replace(values=x.values.mT.contiguous().mT) if column_major else x


def call(function, a, b, **options):
    return function(a.values, b.values, a_scale=a.scale, b_scale=b.scale, **options)


def assert_rounds(out, exact, dtype=torch.bfloat16):
    """As if the exact result had been rounded. Hopper's sums are only as good as float16's ulp."""
    assert out.dtype == dtype
    out = out.half() if dtype == torch.float32 else out
    tv.testing.assert_accurate(out, exact=exact, plain=exact.to(out.dtype))
    zero = exact == 0  # a whole row or column of them is padding
    assert (out[zero.all(-1, keepdim=True) | zero.all(-2, keepdim=True)] == 0).all()
