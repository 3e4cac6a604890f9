"""The parameters of the FP8 products, and their one validation.

Each has `unscaled`, the params of the 16-bit product of the same shapes.
"""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.matmul import params
from torch_vidrial.ops.matmul.fp8 import scales
from torch_vidrial.ops.matmul.fp8.scales import Scaled
from torch_vidrial.runtime.roles import Role

# A shard need not be whole blocks, so nothing is split.
Whole = Annotated[Tensor, Role("---")]


class Params(NamedTuple):
    a: Whole
    b: Whole
    a_scale: Whole
    b_scale: Whole
    out_dtype: str  # its name, for no replay could take a dtype
    m: Tensor | None
    n: Tensor | None
    k: Tensor | None
    function: str  # the traced epilogue, or ""
    captured: list[Tensor]
    integers: list[int]
    reals: list[float]
    matrix_rows: int = 0

    @property
    def operands(self) -> tuple[Scaled, ...]:
        return Scaled(self.a, self.a_scale, False), Scaled(self.b, self.b_scale, True)

    @property
    def unscaled(self) -> params.Params | params.FusedParams:
        plain = params.Params(self.a, self.b, self.m, self.n, self.k)
        own = self.function, self.captured, self.integers, self.reals, self.matrix_rows
        return params.FusedParams(*plain, *own) if self.function else plain


class DualParams(NamedTuple):
    a: Whole
    b_gate: Whole
    b_up: Whole
    a_scale: Whole
    gate_scale: Whole
    up_scale: Whole
    out_dtype: str
    activation: str | None  # its name, unless it is a traced function
    function: str
    captured: list[Tensor]
    integers: list[int]
    reals: list[float]

    @property
    def operands(self) -> tuple[Scaled, ...]:
        weights = Scaled(self.b_gate, self.gate_scale, True), Scaled(self.b_up, self.up_scale, True)
        return Scaled(self.a, self.a_scale, False), *weights

    @property
    def unscaled(self) -> params.DualParams | params.FusedDualParams:
        if self.activation is not None:
            return params.DualParams(self.a, self.b_gate, self.b_up, self.activation)
        own = self.function, self.captured, self.integers, self.reals
        return params.FusedDualParams(self.a, self.b_gate, self.b_up, *own)


class GroupedParams(NamedTuple):
    a: Whole
    b: Whole
    a_scale: Whole
    b_scale: Whole
    out_dtype: str
    offs: Tensor
    bias: Tensor | None = None

    @property
    def operands(self) -> tuple[Scaled, ...]:
        """If the groups divide K, a scale of three dimensions has a matrix for each."""
        along_k = self.a.dim() == self.b.dim()
        return tuple(
            Scaled(x.expand(self.offs.shape[0], -1, -1) if along_k and s.dim() == 3 else x, s, is_b)
            for x, s, is_b in ((self.a, self.a_scale, False), (self.b, self.b_scale, True))
        )

    @property
    def unscaled(self) -> params.GroupedParams:
        return params.GroupedParams(self.a, self.b, self.offs, self.bias)


AnyParams = Params | DualParams | GroupedParams
NAMES = ("a", "a_scale"), ("b", "b_scale")
DUAL_NAMES = ("a", "a_scale"), ("b_gate", "b_scale"), ("b_up", "b_scale")
_DTYPES = {str(dtype): dtype for dtype in params.FP8_RESULTS}


def result_dtype(p: AnyParams) -> torch.dtype:
    return _DTYPES[p.out_dtype]


def check_types(names: Any, operands: tuple[Any, ...], given: tuple[Any, ...]) -> None:
    for (name, _), x in zip(names, operands, strict=True):
        live_sizes.check_device(name, x, "a", operands[0])
    for (name, scale_name), x, scale in zip(names, operands, given, strict=True):
        scales.check_types(x, name, scale, scale_name)


def check_shapes(names: Any, operands: tuple[Scaled, ...]) -> None:
    for (name, scale_name), x in zip(names, operands, strict=True):
        scales.check_shape(x, name, scale_name)


def _check(p: AnyParams, names: Any, check_unscaled: Any) -> None:
    check_types(names, p[: len(names)], p[len(names) : 2 * len(names)])
    if p.out_dtype not in _DTYPES:
        raise TypeError(f"out_dtype must be one of {', '.join(_DTYPES)}, not {p.out_dtype}")
    check_unscaled(p.unscaled)
    check_shapes(names, p.operands)


def check(p: Params) -> None:
    _check(p, NAMES, params.check_fused if p.function else params.check)


def check_dual(p: DualParams) -> None:
    named = p.activation is not None
    _check(p, DUAL_NAMES, params.check_dual_matrix if named else params.check_fused_dual)
    _, gate, up = p.operands
    if gate.block_lines() != up.block_lines():
        raise ValueError(
            "b_scale must be by block for both b_gate and b_up, or for neither, but has shapes "
            f"{tuple(p.gate_scale.shape)} and {tuple(p.up_scale.shape)}"
        )


def check_grouped(p: GroupedParams) -> None:
    _check(p, NAMES, params.check_grouped)
