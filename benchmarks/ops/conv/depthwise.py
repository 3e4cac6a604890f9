"""Depthwise convolutions against cuDNN, which gets both memory formats."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from harness.contest import Contest, Judge, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import random
from torch_vidrial.tuning.accuracy import Bound

PEERS = "cuDNN", "NCHW"
_JUDGED = 8  # channels at either end: they are independent, and float64 is slow


class Shape(NamedTuple):
    input: tuple[int, ...]
    taps: int
    stride: int = 1


def _named(*shapes: Shape) -> dict[str, Shape]:
    def name(x: Shape) -> str:
        kernel = "x".join([str(x.taps)] * (len(x.input) - 2))
        return f"{x.input} {kernel}" + f" stride {x.stride}" * (x.stride > 1)

    return {name(x): x for x in shapes}


CONVNEXT = _named(*(Shape((128, 96 << i, 56 >> i, 56 >> i), 7) for i in range(4)))
OTHERS = _named(
    Shape((8, 256, 64, 64), 7),
    Shape((128, 144, 56, 56), 3),
    Shape((128, 96, 112, 112), 3, 2),
    Shape((128, 672, 14, 14), 5),
    Shape((32, 256, 28, 28), 13),
    Shape((32, 512, 1024), 31),
    Shape((8, 108, 16, 28, 28), 3),
)


def results(function: Callable[..., Tensor], d_out: Tensor | None, *inputs: Tensor) -> list[Tensor]:
    """The output, and with `d_out` the gradients of the input, the weight and the bias."""
    if d_out is None:
        return [function(*inputs)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]


def judge_of(formula: Callable[..., Tensor], d_out: Tensor | None, *inputs: Tensor) -> Judge:
    """For `results`. The formula must take any number of channels."""

    def some(tensors: Sequence[Tensor], images: int) -> list[Tensor]:
        dims = [int(i < images) for i in range(len(tensors))]
        return [
            torch.cat([x.narrow(dim, start, _JUDGED) for start in (0, -_JUDGED)], dim)
            for x, dim in zip(tensors, dims, strict=True)
        ]

    def found(dtype: torch.dtype) -> list[Tensor]:
        upstream = d_out if d_out is None else some([d_out], 1)[0].to(dtype)
        with torch.backends.cudnn.flags(enabled=False):
            return results(formula, upstream, *(x.to(dtype) for x in some(inputs, 1)))

    dtype = inputs[0].dtype
    pairs = zip(found(torch.float64), found(dtype), strict=True)
    bounds = [Bound(exact, plain, dtype, 0) for exact, plain in pairs]
    return lambda actual: next(filter(None, map(Bound.violation, bounds, some(actual, 2))), None)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def row(shape: Shape, contest: Contest, train: bool) -> Row:
    torch.backends.cudnn.benchmark = True
    dims, channels = len(shape.input) - 2, shape.input[1]
    weight = random(channels, 1, *[shape.taps] * dims, scale=shape.taps ** (-dims / 2))
    x, bias = random(*shape.input), random(channels)

    def convolution(
        module: object, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        function: Callable[..., Tensor] = getattr(module, f"conv{dims}d")
        return function(x, weight, bias, shape.stride, shape.taps // 2, groups=x.shape[1])

    ours, theirs = partial(convolution, tv), partial(convolution, F)
    d_out = random(*shape.input[:2], *(-(-n // shape.stride) for n in shape.input[2:]))
    first = d_out if train else None, x, weight, bias
    last: Any = [y if y is None or y is bias or dims == 1 else _channels_last(y) for y in first]
    contest.enter({OURS: partial(results, ours, *last), "cuDNN": partial(results, theirs, *last)})
    if dims > 1:  # PyTorch's 1-D convolutions have only that format
        contest.enter({f"{OURS} NCHW": partial(results, ours, *first)})
        contest.enter({"NCHW": partial(results, theirs, *first)})

    def rounded_twice(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return theirs(x, weight) + bias.view(-1, *[1] * dims)  # as PyTorch adds cuDNN's bias

    flops = 2 * d_out.numel() * weight[0].numel() * (3 if train else 1)
    return {"flops": flops, **contest.run(judge_of(rounded_twice, *first))}
