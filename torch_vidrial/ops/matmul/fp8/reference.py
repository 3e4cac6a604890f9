"""The FP8 products in plain PyTorch: the other products' formulas, on dequantised operands."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.fp8.params import (
    AnyParams,
    DualParams,
    GroupedParams,
    Params,
    result_dtype,
)
from torch_vidrial.ops.matmul.params import sums_dtype


def _dequantized(p: AnyParams) -> Any:
    operands: Any = [x.dequantized(sums_dtype(p.a)) for x in p.operands]
    return type(p.unscaled)(*operands, *p.unscaled[len(operands) :])


def _rounded(p: AnyParams, out: Tensor) -> Tensor:
    """The tuner widens every input to float64, for an exact result."""
    return out if out.dtype == torch.float64 else out.to(result_dtype(p))


def matmul(p: Params) -> Tensor:
    found = reference.product(_dequantized(p))
    return _rounded(p, found[0] if p.function else found)


def dual_matmul(p: DualParams) -> Tensor:
    return _rounded(p, reference.dual_matmul(_dequantized(p))[0])


def grouped_matmul(p: GroupedParams) -> Tensor:
    wide = _dequantized(p)
    if p.a.dim() == p.b.dim():
        return _rounded(p, reference.groups_of_the_sum(wide.a, wide.b, p.offs, p.bias))
    return _rounded(p, reference.grouped_matmul(wide))
