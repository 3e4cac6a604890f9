"""A linear layer, and a pointwise function of its output."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import cold, judge_by, random, result, weight_gradient

# Each takes the sums, then one value of each tensor. With them are the tensors' indices.
FUNCTIONS: dict[str, tuple[Callable[..., Tensor], list[str]]] = {
    "bias and GELU": (lambda x, bias: F.gelu(x + bias), ["n"]),
    "residual": (lambda x, residual: x + residual, ["mn"]),
    "scales": (lambda x, by_row, by_col: x * by_row * by_col, ["m", "n"]),
}
_SIZES = [(8192, 8192, 8192), (4096, 4096, 4096), (8192, 4096, 1024), (2048, 2048, 2048)]
_SIZES += [(512, 4096, 4096), (16, 14336, 4096), (1, 4096, 4096)]
Shape = tuple[str, int, int, int]
SHAPES = {
    "{}, m{} n{} k{}".format(name, *sizes): (name, *sizes) for name in FUNCTIONS for sizes in _SIZES
}
TRAINED = {title: shape for title, shape in SHAPES.items() if shape[1] == 4096}
PLAIN = "no epilogue"


def fused(name: str, a: Tensor, weight: Tensor, *tensors: Tensor) -> Tensor:
    function, indices = FUNCTIONS[name]

    def epilogue(x: Tensor, row: Tensor, col: Tensor) -> Tensor:
        at: dict[str, Any] = {"m": row, "n": col, "mn": (row, col)}
        return function(x, *(t[at[i]] for t, i in zip(tensors, indices, strict=True)))

    return tv.matmul(a, weight.T, epilogue=epilogue)


def pointwise(name: str, x: Tensor, *tensors: Tensor) -> Tensor:
    function, indices = FUNCTIONS[name]
    pairs = zip(tensors, indices, strict=True)
    return function(x, *(t[:, None] if i == "m" else t for t, i in pairs))


def tensors_of(shape: Shape) -> list[Tensor]:
    name, m, n, k = shape
    shapes = {"m": [m], "n": [n], "mn": [m, n]}
    own = [random(*shapes[index]) for index in FUNCTIONS[name][1]]
    return [random(m, k), random(n, k, scale=k**-0.5), *own]


def row(shape: Shape, contest: Contest, train: bool = False) -> Row:
    name, m, n, k = shape
    (a, *others), d_out = tensors_of(shape), random(m, n)
    copies = cold(*others)

    def after_cublas(function: Any, a: Tensor, weight: Tensor, *tensors: Tensor) -> Any:
        return function(name, F.linear(a, weight), *tensors)

    step = functools.partial(weight_gradient, d_out) if train else result
    torch.compiler.reset()
    formula = functools.partial(after_cublas, pointwise)
    compiled = functools.partial(after_cublas, torch.compile(pointwise, dynamic=False))
    functions = {OURS: functools.partial(fused, name), "cuBLAS, then torch.compile": compiled}
    contest.enter({key: lambda f=f: step(f, a, *next(copies)) for key, f in functions.items()})
    judge = judge_by(functools.partial(step, formula), a, *others)
    if train:
        return {"flops": 6 * m * n * k, **contest.run(judge)}

    # The plain product's result is a list, so that it is judged by its own formula.
    contest.enter({f"{OURS}, {PLAIN}": lambda: [tv.matmul(a, next(copies)[0].T)]})
    plain = judge_by(F.linear, a, others[0])
    times = contest.run(lambda found: plain(*found) if isinstance(found, list) else judge(found))
    return {"flops": 2 * m * n * k, **times}
