"""The first half of a Llama MLP: silu(gate(x)) * up(x)."""

import functools

import torch
import torch.nn.functional as F
from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import cold, judge_by, random, result, weight_gradient

_WIDTHS = {"1b": (2048, 8192), "8b": (4096, 14336), "70b": (8192, 28672)}
Shape = tuple[int, int, int]
SHAPES = {
    f"llama-{model} m{m}": (m, *widths)
    for model, widths in _WIDTHS.items()
    for m in (16, 512, 2048, 8192)
}
TRAINED = {name: shape for name, shape in SHAPES.items() if shape[0] == 2048}


def _formula(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _ours(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return tv.dual_matmul(x, gate.T, up.T)


def row(shape: Shape, contest: Contest, train: bool) -> Row:
    m, k, n = shape
    x, d_out, weights = random(m, k), random(m, n), random(2, n, k, scale=k**-0.5).unbind()
    copies = cold(*weights)

    step = functools.partial(weight_gradient, d_out) if train else result
    torch.compiler.reset()
    compiled = torch.compile(_formula, dynamic=False)
    functions = {OURS: _ours, "torch.compile": compiled, "eager": _formula}
    contest.enter({name: lambda f=f: step(f, x, *next(copies)) for name, f in functions.items()})
    times = contest.run(judge_by(functools.partial(step, _formula), x, *weights))
    return {"flops": (12 if train else 4) * m * n * k, **times}
