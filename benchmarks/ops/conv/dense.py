"""Dense and grouped convolutions with a bias, against cuDNN with `benchmark=True`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from harness.contest import Contest, Judge, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import judge_by, random, result, weight_gradient

PEERS = "cuDNN", "NCHW", "torch.compile"
_JUDGED = 8  # the last filters, for float64 is slow


class Shape(NamedTuple):
    input: tuple[int, ...]
    filters: int = 0  # or as many as the channels
    taps: int = 3
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        kernel = "x".join([str(self.taps)] * (len(self.input) - 2))
        others = ("to", self.filters), ("stride", self.stride), ("groups", self.groups)
        return " ".join([f"{self.input} {kernel}", *(f"{word} {n}" for word, n in others if n > 1)])


def _named(*shapes: Shape) -> dict[str, Shape]:
    return {str(shape): shape for shape in shapes}


IMAGES = _named(
    *(Shape((128, 64 << i, 56 >> i, 56 >> i)) for i in range(4)),  # ResNet-50
    *(Shape((4, 320 << i, 128 >> i, 128 >> i)) for i in range(3)),  # SDXL's UNet
    *(Shape((1, 128 << i, 1024 >> i, 1024 >> i)) for i in range(3)),  # its VAE
)
VIDEOS = _named(*(Shape((1, 96 << i, 6, 480 >> i, 416 >> i)) for i in range(3)))  # Wan's VAE
FUSED = _named(*(list(IMAGES.values())[i] for i in (0, 2, 4, 7, 8)))
OTHERS = _named(
    Shape((128, 256, 56, 56), 64, taps=1),
    Shape((128, 256, 14, 14), 1024, taps=1),
    Shape((128, 128, 56, 56), stride=2),
    Shape((2, 1280, 8, 8)),
    Shape((32, 64, 64, 64), taps=5),
    Shape((128, 32, 112, 112)),
    Shape((64, 512, 28, 28), groups=4),
    Shape((128, 256, 28, 28), groups=32),
    Shape((128, 3, 224, 224), 64, taps=7, stride=2),
    Shape((1, 128, 1024, 1024), 3),
    Shape((16, 1280, 3000)),
    Shape((16, 128, 16384), taps=7),
)


def tensors_of(shape: Shape) -> list[Tensor]:
    """The input, the weight, the bias and a tensor like the output, all channels-last."""
    (batch, channels, *sizes), filters = shape.input, shape.filters or shape.input[1]
    weight = filters, *[shape.taps] * len(sizes), channels // shape.groups
    tensors = [
        random(batch, *sizes, channels),
        random(*weight, scale=math.prod(weight[1:]) ** -0.5),
        random(filters),
        random(batch, *(-(-n // shape.stride) for n in sizes), filters),
    ]
    return [x if x.dim() == 1 else x.movedim(-1, 1) for x in tensors]


def convolution(module: Any, shape: Shape, x: Tensor, *rest: Tensor, **named: Any) -> Any:
    function, groups = getattr(module, f"conv{x.dim() - 2}d"), x.shape[1] // rest[0].shape[1]
    return function(x, *rest, shape.stride, shape.taps // 2, 1, groups, **named)


def _judge(formula: Callable[..., Tensor], tensors: list[Tensor], dim: int) -> Judge:
    """The formula takes `tensors_of`, and the filters are dimension `dim` of its result."""
    (x, weight, bias, like_out), count = tensors, min(_JUDGED, len(tensors[2]))
    some = x[:, -weight.shape[1] :], weight[-count:], bias[-count:], like_out[:, -count:]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        judge = judge_by(formula, *some)
    return lambda found: judge(found.narrow(dim, -count, count))


def _flops(tensors: list[Tensor]) -> int:
    return 2 * tensors[3].numel() * tensors[1][0].numel()


def row(shape: Shape, contest: Contest, train: bool = False) -> Row:
    def step(module: Any, x: Tensor, weight: Tensor, bias: Tensor, d_out: Tensor) -> Tensor:
        run = partial(weight_gradient, d_out) if train else result
        return run(partial(convolution, module, shape), x, weight, bias)

    torch.backends.cudnn.benchmark = True
    last = tensors_of(shape)
    first = [x.contiguous() for x in last]
    usual = last if len(shape.input) > 3 else first  # PyTorch's conv1d has no other format
    contest.enter({OURS: partial(step, tv, *usual), "cuDNN": partial(step, F, *usual)})
    if usual is last:
        contest.enter({f"{OURS} NCHW": partial(step, tv, *first), "NCHW": partial(step, F, *first)})
    judge = _judge(partial(step, F), last, dim=0 if train else 1)
    return {"flops": _flops(last) * (3 if train else 1), **contest.run(judge)}


def block(shape: Shape, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return F.silu(convolution(F, shape, x, weight, bias)) + residual


compiled_block = torch.compile(block, dynamic=False)


def fused_block(shape: Shape, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Any:
    matrix = residual.movedim(1, -1).flatten(0, -2)
    return convolution(
        tv, shape, x, weight, bias, epilogue=lambda x, row, col: F.silu(x) + matrix[row, col]
    )


def fused_row(shape: Shape, contest: Contest) -> Row:
    torch.backends.cudnn.benchmark = True
    tensors = tensors_of(shape)
    functions = {OURS: fused_block, "torch.compile": compiled_block}
    contest.enter({name: partial(f, shape, *tensors) for name, f in functions.items()})
    return {"flops": _flops(tensors), **contest.run(_judge(partial(block, shape), tensors, dim=1))}
