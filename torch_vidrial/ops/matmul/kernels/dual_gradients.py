"""From the gradient of `tv.dual_matmul`'s output to those of its two products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.jit.program import VOID, CppType
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.matmul import activations, reference
from torch_vidrial.ops.matmul.kernels import planning
from torch_vidrial.ops.matmul.params import DualGradientParams
from torch_vidrial.tracing import printer
from torch_vidrial.tuning.space import unrecorded

_COLS_A_BLOCK = 1024


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    aligned: bool
    function: CppType = unrecorded(VOID)


def _example(
    device: str,
    activation: str = "silu",
    dtype: torch.dtype = torch.bfloat16,
    m: int = 4096,
    n: int = 14336,
) -> tuple[Any, ...]:
    tensors = torch.randn(3, m, n, device=device, dtype=dtype)
    traced: Any = activations.traced(activation)
    return (DualGradientParams(tensors[0], tensors[1:], activation, *traced),)


@kernel(
    "_dual_gradients",
    "matmul/dual_gradients.cuh",
    "matmul::DualGradients",
    listed_as="matmul_dual_gradients",
    reference=reference.dual_gradients,
    example=_example,
)
def of_products(p: DualGradientParams) -> Call[Tensor]:
    d_out, products = p.d_out, p.products
    d_products, (rows, cols) = products.new_empty(products.shape), d_out.shape
    if call := planning.without_launch(d_products, d_out, 1, rows, cols, 1):
        return call
    spec = Spec(d_out.dtype, cols % 8 == 0, printer.struct(p.traced))
    arguments = d_out, products, d_products, *printer.arguments(p.traced)
    blocks = rows * -(-cols // _COLS_A_BLOCK)
    return Call(d_products, spec, arguments, lambda tuning, gpu: blocks)
