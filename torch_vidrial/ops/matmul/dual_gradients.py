"""From the gradient of `tv.dual_matmul`'s output to those of its two products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.matmul import planning, reference
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel
from torch_vidrial.tuning.space import NoTuning

_COLS_A_BLOCK = 1024


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    activation: int
    aligned: bool


def _formula(d_out: Tensor, products: Tensor, activation: str) -> Tensor:
    gate, up = products
    activated, pull_back = reference.ACTIVATIONS[activation]
    return torch.stack([pull_back(d_out * up, gate), d_out * activated(gate)])


def _example(
    device: str,
    activation: str = "silu",
    dtype: torch.dtype = torch.bfloat16,
    m: int = 4096,
    n: int = 14336,
) -> tuple[Any, ...]:
    flows = torch.randn(3, m, n, device=device, dtype=dtype)
    return flows[0], flows[1:], activation


@kernel(
    "vidrial::_dual_gradients",
    header=planning.HEADERS / "dual_gradients.cuh",
    struct="vidrial::matmul::DualGradients",
    tuning=NoTuning,
    reference=_formula,
    repeatable=lambda spec: True,
    example=_example,
)
def of_products(d_out: Tensor, products: Tensor, activation: str) -> Call[Tensor]:
    d_products, (rows, cols) = products.new_empty(products.shape), d_out.shape
    if call := planning.without_launch(d_products, d_out, 1, rows, cols, 1):
        return call
    spec = Spec(d_out.dtype, list(reference.ACTIVATIONS).index(activation), cols % 8 == 0)
    blocks = rows * -(-cols // _COLS_A_BLOCK)
    return Call(d_products, spec, (d_out, products, d_products), lambda tuning, gpu: blocks)


planning.map_in_a_loop(of_products)
