"""The parameters of the matrix products, and their one validation."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.matmul import activations, derivatives
from torch_vidrial.runtime.roles import Role
from torch_vidrial.tracing import Traced

FP8_RESULTS = torch.bfloat16, torch.float16, torch.float32


def _operand(dims: str) -> Role:
    return Role(dims, grad=True, autocast=True)


def _live_size(letter: str) -> Role:
    return Role("b", from_start=(letter, lambda size, start: size.clamp(min=0) - start))


class Params(NamedTuple):
    """Two matrices, or two batches of them of one length."""

    a: Annotated[Tensor, _operand("bmk")]
    b: Annotated[Tensor, _operand("bkn")]
    m: Annotated[Tensor | None, _live_size("m")] = None
    n: Annotated[Tensor | None, _live_size("n")] = None
    k: Annotated[Tensor | None, _live_size("k")] = None


def _traced(p: Any) -> Traced:
    return Traced(p.function, p.captured, p.integers, p.reals)


class FusedParams(NamedTuple):
    """Those of the plain product, and a traced function of each sum, its row and its column."""

    a: Annotated[Tensor, _operand("b--")]
    b: Annotated[Tensor, _operand("b--")]
    m: Annotated[Tensor | None, Role("b")]
    n: Annotated[Tensor | None, Role("b")]
    k: Annotated[Tensor | None, Role("b")]
    function: str
    captured: Annotated[list[Tensor], Role(grad=True)]
    integers: list[int]
    reals: list[float]
    matrix_rows: int = 0  # if a batch is folded into the rows, which then count from 0 in each
    for_backward: bool = False

    @property
    def traced(self) -> Traced:
        return _traced(self)

    @property
    def keeps_sums(self) -> bool:
        """Whether it also returns them, rounded."""
        return self.for_backward and derivatives.of(self.function).need_sums


class EpilogueGradientParams(NamedTuple):
    d_out: Annotated[Tensor, Role("b--")]
    sums: Annotated[Tensor | None, Role("b--")]
    m: Annotated[Tensor | None, Role("b")]
    n: Annotated[Tensor | None, Role("b")]
    function: str
    captured: list[Tensor]
    integers: list[int]
    reals: list[float]
    matrix_rows: int = 0

    @property
    def traced(self) -> Traced:
        return _traced(self)


class DualParams(NamedTuple):
    """K is never split, for the activation needs whole sums."""

    a: Annotated[Tensor, _operand("m-")]
    b_gate: Annotated[Tensor, _operand("-n")]
    b_up: Annotated[Tensor, _operand("-n")]
    activation: str = "silu"
    for_backward: bool = False  # also returns the two products, stacked

    @property
    def traced(self) -> Traced:
        return activations.traced(self.activation)


class FusedDualParams(NamedTuple):
    """With a traced function as the activation."""

    a: Annotated[Tensor, _operand("m-")]
    b_gate: Annotated[Tensor, _operand("-n")]
    b_up: Annotated[Tensor, _operand("-n")]
    function: str
    captured: Annotated[list[Tensor], Role(grad=True)]
    integers: list[int]
    reals: list[float]
    for_backward: bool = False

    @property
    def activation(self) -> None:
        """It has no name."""

    @property
    def traced(self) -> Traced:
        return _traced(self)


class DualGradientParams(NamedTuple):
    d_out: Annotated[Tensor, Role("mn")]
    products: Annotated[Tensor, Role("-mn")]
    activation: str | None  # its name, if it has one
    function: str
    captured: list[Tensor]
    integers: list[int]
    reals: list[float]

    @property
    def traced(self) -> Traced:
        return _traced(self)


class GroupedParams(NamedTuple):
    """One operand, or each, has two dimensions, of which `offs` divides one.

    The bias has three, and broadcasts to the groups, the rows of `a` and the columns of `b`.
    """

    a: Annotated[Tensor, _operand("-k")]
    b: Annotated[Tensor, _operand("-kn")]
    offs: Tensor
    bias: Annotated[Tensor | None, _operand("---")] = None
    float_output: bool = False  # not a dtype, which no replay could take

    @property
    def out_dtype(self) -> torch.dtype:
        return sums_dtype(self.a) if self.float_output else self.a.dtype


def check_operands(a: Tensor, b: Tensor, name: str = "b") -> None:
    live_sizes.check_device(name, b, "a", a)
    if a.dtype != b.dtype or not a.is_floating_point():
        raise TypeError(
            f"a and {name} must have one floating-point dtype, but have {a.dtype} and {b.dtype}"
        )
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a and {name} must be (..., M, K) and (..., K, N), but have shapes "
            f"{tuple(a.shape)} and {tuple(b.shape)}"
        )


def check_sizes(sizes: Sequence[Tensor | None], a: Tensor, batch: tuple[int, ...]) -> None:
    for name, size in zip("mnk", sizes, strict=True):
        if size is not None:
            live_sizes.check_integers(name, size, "a", a)
            if size.dim() and tuple(size.shape) != batch:
                each = f", or one for each product, {batch}" if batch else ""
                raise ValueError(
                    f"{name} must be one size with no dimensions{each}, "
                    f"but has shape {tuple(size.shape)}"
                )


def check(p: Params | FusedParams) -> None:
    a, b, *sizes = p[:5]
    check_operands(a, b)
    if a.dim() > 3 or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(
            f"the op takes two matrices or two equal batches, not {a.shape} and {b.shape}"
        )
    check_sizes(sizes, a, tuple(a.shape[:-2]))


def check_fused(p: FusedParams) -> None:
    check(p)
    if any(map(_is_dtensor, (p.a, p.b, *p.captured))):
        raise TypeError("an epilogue takes no DTensors: call tv.matmul on their local parts")
    extents = ("row", p.matrix_rows or p.a.shape[-2]), ("col", p.b.shape[-1])
    p.traced.check("epilogue", extents, p.a.device)


def check_fused_dual(p: FusedDualParams) -> None:
    check_dual_matrix(p)
    if p.captured and any(map(_is_dtensor, (p.a, p.b_gate, p.b_up, *p.captured))):
        raise TypeError("with DTensors, an activation cannot capture a tensor")
    p.traced.check("activation", (), p.a.device)


def _is_dtensor(x: Tensor) -> bool:
    return hasattr(x, "placements")


def check_dual_matrix(p: DualParams | FusedDualParams) -> None:
    check_dual(p.a, p.b_gate, p.b_up, p.activation)
    if p.a.dim() != 2:
        raise ValueError(f"the op takes a matrix as a, not {tuple(p.a.shape)}")


def check_dual(a: Tensor, b_gate: Tensor, b_up: Tensor, activation: str | None) -> None:
    check_operands(a, b_gate, "b_gate")
    check_operands(a, b_up, "b_up")
    if b_gate.dim() != 2 or b_gate.shape != b_up.shape:
        raise ValueError(
            "b_gate and b_up must be matrices of one shape, but have shapes "
            f"{tuple(b_gate.shape)} and {tuple(b_up.shape)}"
        )
    if activation is not None:
        check_activation(activation)


def check_activation(activation: str) -> None:
    if activation not in activations.NAMES:
        raise ValueError(
            f"activation must be a function or one of {', '.join(activations.NAMES)}, "
            f"not {activation!r}"
        )


def check_grouped(p: GroupedParams) -> None:
    a, b, offs, bias, _ = p
    check_operands(a, b)
    if min(a.dim(), b.dim()) > 2 or max(a.dim(), b.dim()) > 3:
        raise ValueError(
            "with offs, one of a and b must have 2 dimensions and the other 2 or 3, but they have "
            f"shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    live_sizes.check_integers("offs", offs, "a", a)
    groups = tuple(a.shape[:-2] or b.shape[:-2])
    if offs.dim() != 1 or (groups and offs.shape != groups):
        raise ValueError(
            f"offs must hold one end for each group, {groups or '(groups,)'}, "
            f"but has shape {tuple(offs.shape)}"
        )
    if bias is not None:
        check_bias(bias, a, (offs.shape[0], a.shape[-2], b.shape[-1]))
        divided = 1 if a.dim() == b.dim() else bias.shape[1 if b.dim() == 3 else 2]
        if divided != 1 and bias.shape[0] != 1:
            raise ValueError(
                "bias cannot vary both by group and along the dimension that offs divides, "
                f"but has shape {tuple(bias.shape)}"
            )


def check_bias(bias: Tensor, a: Tensor, shape: tuple[int, int, int]) -> None:
    live_sizes.check_device("bias", bias, "a", a)
    check_result_dtype("bias", bias.dtype, a)
    if bias.dim() != 3 or any(x != y and x != 1 for x, y in zip(bias.shape, shape, strict=True)):
        raise ValueError(
            f"bias must broadcast to the groups, rows and columns, {shape}, "
            f"but stands for {tuple(bias.shape)}"
        )


def check_result_dtype(name: str, dtype: torch.dtype, a: Tensor) -> None:
    if a.dtype == torch.float8_e4m3fn:
        if dtype not in FP8_RESULTS:
            raise TypeError(f"with FP8, {name} must be bfloat16, float16 or float32, not {dtype}")
    elif dtype not in (a.dtype, sums_dtype(a)):
        wide = "" if a.dtype == sums_dtype(a) else " or torch.float32"
        raise TypeError(f"with operands of {a.dtype}, {name} must be the same{wide}, not {dtype}")


def sums_dtype(operand: Tensor) -> torch.dtype:
    return torch.float64 if operand.dtype == torch.float64 else torch.float32
