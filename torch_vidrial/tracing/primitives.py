"""The operations of a graph, named as in torch._prims. PyTorch decomposes all others into these."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Primitive(NamedTuple):
    function: Callable[..., Tensor]
    cpp: str  # the operands have one type. csrc/vidrial/pointwise/math.cuh has the functions.
    approximate: str | None = None  # for float32, where no decision hangs on the last bit


def _div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


_MATH = "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log log10"
_MATH += " log1p log2 sin sinh tan tanh trunc"
_APPROXIMATE = {
    "erf": "pointwise::approximate_erf({0})",
    "exp": "fast_exp2({0} * 1.44269504f)",
    "exp2": "fast_exp2({0})",
    "log": "__logf({0})",
    "log2": "__log2f({0})",
    "tanh": "arch::approximate_tanh({0})",
}
_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_OWN_UNARY = "abs bitwise_not isfinite sign signbit"
_OWN_BINARY = "add sub mul floor_divide fmod remainder pow"

PRIMITIVES: dict[str, Primitive] = {
    **{
        n: Primitive(getattr(torch, n), f"::{n}({{0}})", _APPROXIMATE.get(n)) for n in _MATH.split()
    },
    **{n: Primitive(getattr(torch, n), f"{{0}} {x} {{1}}") for n, x in _OPERATORS.items()},
    **{n: Primitive(getattr(torch, n), f"pointwise::{n}({{0}})") for n in _OWN_UNARY.split()},
    **{
        n: Primitive(getattr(torch, n), f"pointwise::{n}({{0}}, {{1}})")
        for n in _OWN_BINARY.split()
    },
    **{
        n: Primitive(getattr(torch, n), *(f"{x}::{n}({{0}}, {{1}})" for x in ("pointwise", "arch")))
        for n in ("maximum", "minimum")
    },
    **{n: Primitive(getattr(torch, n), f"::{n}({{0}}, {{1}})") for n in ("atan2", "hypot")},
    "convert_element_type": Primitive(lambda x: x, "{0}"),
    "div": Primitive(_div, "pointwise::div({0}, {1})", "{0} * arch::approximate_reciprocal({1})"),
    "neg": Primitive(torch.neg, "-{0}"),
    "reciprocal": Primitive(
        torch.reciprocal, "pointwise::reciprocal({0})", "arch::approximate_reciprocal({0})"
    ),
    "round": Primitive(torch.round, "::rint({0})"),
    "rsqrt": Primitive(torch.rsqrt, "pointwise::reciprocal(pointwise::sqrt({0}))", "rsqrtf({0})"),
    "shift_left": Primitive(torch.bitwise_left_shift, "pointwise::shift_left({0}, {1})"),
    "shift_right_arithmetic": Primitive(
        torch.bitwise_right_shift, "pointwise::shift_right({0}, {1})"
    ),
    "sqrt": Primitive(torch.sqrt, "pointwise::sqrt({0})", "arch::approximate_sqrt({0})"),
    "where": Primitive(torch.where, "{0} ? {1} : {2}"),
}
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
DIVISIONS = "div", "floor_divide", "fmod", "remainder"
