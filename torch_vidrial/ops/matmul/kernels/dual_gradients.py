"""From the gradient of `tv.dual_matmul`'s output to those of its two products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.kernels import planning
from torch_vidrial.ops.matmul.params import ACTIVATIONS, DualGradientParams

_COLS_A_BLOCK = 1024


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    activation: int
    aligned: bool


def _example(
    device: str,
    activation: str = "silu",
    dtype: torch.dtype = torch.bfloat16,
    m: int = 4096,
    n: int = 14336,
) -> tuple[Any, ...]:
    tensors = torch.randn(3, m, n, device=device, dtype=dtype)
    return (DualGradientParams(tensors[0], tensors[1:], activation),)


@kernel(
    "_dual_gradients",
    "matmul/dual_gradients.cuh",
    "matmul::DualGradients",
    listed_as="matmul_dual_gradients",
    reference=reference.dual_gradients,
    example=_example,
)
def of_products(p: DualGradientParams) -> Call[Tensor]:
    d_out, products, activation = p
    d_products, (rows, cols) = products.new_empty(products.shape), d_out.shape
    if call := planning.without_launch(d_products, d_out, 1, rows, cols, 1):
        return call
    spec = Spec(d_out.dtype, ACTIVATIONS.index(activation), cols % 8 == 0)
    blocks = rows * -(-cols // _COLS_A_BLOCK)
    return Call(d_products, spec, (d_out, products, d_products), lambda tuning, gpu: blocks)
