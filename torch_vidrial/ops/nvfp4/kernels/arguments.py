"""What the plans of the two NVFP4 products share."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.program import VOID
from torch_vidrial.ops.nvfp4.params import Product
from torch_vidrial.tracing import printer


def spec_fields(p: Product) -> dict[str, Any]:
    return {
        "dual": p.activation is not None,
        "float_bias": p.bias is not None and p.bias.dtype != p.a.dtype,
        "float_output": p.float_output,
        "function": VOID if p.activation is None else printer.struct(p.activation),
    }


def global_scales(p: Product) -> tuple[Tensor | None, ...]:
    """For `GlobalScales` of csrc/vidrial/nvfp4/format.cuh."""
    return *(p.weights[i][2].expand(p.experts) for i in (0, -1)), p.a_global_scale


def biases(p: Product) -> Tensor | None:
    """A contiguous row for each expert."""
    if p.bias is None:
        return None
    return (p.bias if p.bias.stride(-1) == 1 else p.bias.contiguous()).expand(p.experts, -1)


def sizes(p: Product) -> dict[str, int]:
    found = {"m": -(-p.a.shape[0] // p.experts), "n": p.lines, "k": p.a.shape[1]}
    with_rows = torch.sym_min(p.experts, p.a.shape[0])  # at most
    return found if p.offs is None else found | {"groups": with_rows}
