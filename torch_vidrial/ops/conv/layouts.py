"""The results' memory formats, by PyTorch's rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.conv.params import (
    AnyParams,
    FusedParams,
    GradientParams,
    Params,
    output_shape,
)


def channels_last_order(rank: int) -> tuple[int, ...]:
    """The dimensions, from the innermost."""
    return 1, *range(rank - 1, 1, -1), 0


def _suggests_channels_last(x: Tensor) -> bool:
    """As `Tensor::suggest_memory_format`. Three dimensions count as an image of one row."""
    shape, strides = list(x.shape), list(x.stride())
    if x.dim() == 3:
        shape.insert(2, 1)
        strides.insert(2, shape[3] * strides[2])
    least = strides[1]
    if least == 0:
        return False
    for dim in channels_last_order(len(shape)):
        if shape[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def is_channels_last(p: AnyParams) -> bool:
    """Of the output. PyTorch makes the input of a 1-D convolution contiguous before it looks."""
    by_input = p.input.dim() > 3 and _suggests_channels_last(p.input)
    return by_input or _suggests_channels_last(p.weight)


def new_image(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    strides, step = [0] * len(shape), 1
    for dim in channels_last_order(len(shape)):
        strides[dim], step = step, step * torch.sym_max(shape[dim], 1)
    return like.new_empty_strided(shape, strides)


def new_output(p: Params | FusedParams) -> Any:
    """With an epilogue it is a list: the output, and the sums if they are kept."""
    layout = output_shape(p), is_channels_last(p)
    if isinstance(p, Params):
        return new_image(p.input, *layout)
    return [new_image(p.input, *layout) for _ in range(1 + p.keeps_sums)]


def new_gradient(p: GradientParams, name: str) -> Tensor:
    """The weight's has the weight's own format, to which autograd would copy it."""
    if name == "input":
        return new_image(p.input, p.input.shape, is_channels_last(p))
    if name == "weight":
        return new_image(p.weight, p.weight.shape, _suggests_channels_last(p.weight))
    return p.weight.new_empty((p.weight.shape[0],))


def new_gradients(p: GradientParams) -> list[Tensor]:
    return [new_gradient(p, name) for name in p.wanted]


def as_matrix(image: Tensor) -> Tensor:
    """(pixels, channels), as an epilogue sees it."""
    return image.movedim(1, -1).flatten(0, -2)


def as_image(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    return matrix.unflatten(0, (shape[0], *shape[2:])).movedim(-1, 1)
