"""The parameters of a convolution and of its gradients, and their one validation."""

import math
from typing import Annotated, NamedTuple

from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.matmul import derivatives
from torch_vidrial.runtime.roles import Role
from torch_vidrial.tracing import Traced

_BATCHED = Role("b", grad=True, autocast=True)
_WHOLE = Role("-", grad=True, autocast=True)


class Params(NamedTuple):
    """The input is (N, C, ...) with one to three more dimensions, and each list has as many."""

    input: Annotated[Tensor, _BATCHED]
    weight: Annotated[Tensor, _WHOLE]
    bias: Annotated[Tensor | None, _WHOLE]
    stride: list[int]
    padding: list[int]  # before the first element
    end_padding: list[int]  # after the last. "same" makes it one more where the sum is odd.
    dilation: list[int]
    groups: int


class FusedParams(NamedTuple):
    """And a traced function of each sum, its pixel and its channel. Pixels span the batch."""

    input: Annotated[Tensor, _WHOLE]
    weight: Annotated[Tensor, _WHOLE]
    bias: Annotated[Tensor | None, _WHOLE]
    stride: list[int]
    padding: list[int]
    end_padding: list[int]
    dilation: list[int]
    groups: int
    function: str
    captured: Annotated[list[Tensor], Role(grad=True)]
    integers: list[int]
    reals: list[float]
    for_backward: bool = False

    @property
    def traced(self) -> Traced:
        return Traced(self.function, self.captured, self.integers, self.reals)

    @property
    def keeps_sums(self) -> bool:
        """Whether it also returns them, rounded."""
        return self.for_backward and derivatives.of(self.function).need_sums


class GradientParams(NamedTuple):
    """The results are those that the last three ask for, in that order."""

    d_out: Annotated[Tensor, _BATCHED]
    input: Annotated[Tensor, _BATCHED]
    weight: Annotated[Tensor, _WHOLE]
    stride: list[int]
    padding: list[int]
    end_padding: list[int]
    dilation: list[int]
    groups: int
    of_input: bool
    of_weight: bool
    of_bias: bool

    @property
    def wanted(self) -> list[str]:
        return [name for name in ("input", "weight", "bias") if getattr(self, f"of_{name}")]


AnyParams = Params | FusedParams | GradientParams


def geometry(p: AnyParams) -> tuple[list[int], list[int], list[int], list[int], int]:
    return p.stride, p.padding, p.end_padding, p.dilation, p.groups


def output_shape(p: AnyParams) -> tuple[int, ...]:
    axes = zip(p.input.shape[2:], p.weight.shape[2:], *geometry(p)[:4], strict=True)
    sizes = [
        (size + before + after - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, before, after, dilation in axes
    ]
    return p.input.shape[0], p.weight.shape[0], *sizes


def output_pixels(p: AnyParams) -> int:
    batch, _, *sizes = output_shape(p)
    return batch * math.prod(sizes)


def check(p: Params | FusedParams) -> None:
    _check_tensors(p)
    _check_geometry(p)
    if p.bias is not None:
        _check_like_input("bias", p.bias, p.input)
        if p.bias.dim() != 1 or p.bias.shape[0] != p.weight.shape[0]:
            raise ValueError(
                f"bias must have one element for each of the {p.weight.shape[0]} output channels, "
                f"but has shape {tuple(p.bias.shape)}"
            )


def check_fused(p: FusedParams) -> None:
    check(p)
    if any(hasattr(x, "placements") for x in (p.input, p.weight, *p.captured)):
        raise TypeError("an epilogue takes no DTensors: call the convolution on their local parts")
    extents = ("row", output_pixels(p)), ("col", p.weight.shape[0])
    p.traced.check("epilogue", extents, p.input.device)


def _check_like_input(name: str, x: Tensor, input: Tensor) -> None:
    live_sizes.check_device(name, x, "input", input)
    if x.dtype != input.dtype or not x.is_floating_point():
        raise TypeError(
            f"input and {name} must have one floating-point dtype, "
            f"but have {input.dtype} and {x.dtype}"
        )


def _check_tensors(p: Params | FusedParams) -> None:
    _check_like_input("weight", p.weight, p.input)
    given, weight, groups = tuple(p.input.shape), tuple(p.weight.shape), p.groups
    if len(given) != len(weight) or not 3 <= len(given) <= 5:
        raise ValueError(
            "input and weight must both have 3, 4 or 5 dimensions, "
            f"but have shapes {given} and {weight}"
        )
    if groups < 1:
        raise ValueError(f"groups must be at least 1, not {groups}")
    if 0 in weight or (given[0] and 0 in given):
        raise ValueError(
            f"only the batch may be empty, but input and weight have shapes {given} and {weight}"
        )
    if weight[0] % groups:
        raise ValueError(f"groups={groups} does not divide the {weight[0]} output channels")
    if given[1] != weight[1] * groups:
        raise ValueError(
            f"with groups={groups}, a weight of shape {weight} needs {weight[1] * groups} "
            f"input channels, but input has {given[1]}"
        )


def _check_geometry(p: Params | FusedParams) -> None:
    dims = p.input.dim() - 2
    for name, least in ("stride", 1), ("padding", 0), ("end_padding", 0), ("dilation", 1):
        values = getattr(p, name)
        if len(values) != dims or any(x < least for x in values):
            raise ValueError(
                f"{name} must be an integer of at least {least}, or {dims} of them, "
                f"not {tuple(values)}"
            )
    if any(size < 1 for size in output_shape(p)[2:]):
        padded = map(sum, zip(p.input.shape[2:], p.padding, p.end_padding, strict=True))
        spans = (d * (n - 1) + 1 for d, n in zip(p.dilation, p.weight.shape[2:], strict=True))
        raise ValueError(
            f"the kernel spans {tuple(spans)}, which is more than the padded input, {tuple(padded)}"
        )
