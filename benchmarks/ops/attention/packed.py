"""Packed sequences of equal length, against our dense attention on the same memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.attention.shapes import SUITES, Shape, flops
from torch_vidrial.ops.attention.kernels import cases

SHAPES = SUITES["grid"]
_LARGEST_DIFFERENCE = 0.01


def _packed(x: Tensor) -> Tensor:
    """(B, H, L, D) as (B * L, H, D), which is how the inputs lie in memory."""
    return x.transpose(1, 2).flatten(0, 1)


def _results(
    attention: Callable[..., Tensor], inputs: Sequence[Tensor], d_out: Tensor | None
) -> tuple[Tensor, ...]:
    if d_out is None:
        return (attention(*inputs),)
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attention(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out)


def _fault(expected: Sequence[Tensor], results: Sequence[Tensor]) -> str | None:
    names = "the output", *(f"the gradient of {name}" for name in "qkv")
    for name, wanted, found in zip(names, expected, results, strict=False):
        difference = (found if found.dim() == 3 else _packed(found)) - wanted
        error = difference.norm() / wanted.norm()
        if not error < _LARGEST_DIFFERENCE:
            return f"{name} is {error:.1%} from the dense call's"
    return None


def row(shape: Shape, contest: Contest, train: bool) -> Row:
    q, k, v, causal, *_ = cases.example("cuda", **shape)
    d_out = torch.randn_like(q) if train else None
    offsets = torch.arange(shape["batch"] + 1, device=q.device, dtype=torch.int32) * shape["length"]

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return tv.varlen_attention(q, k, v, offsets, offsets, causal=causal)

    inputs, packed_d_out = (
        [_packed(x) for x in (q, k, v)],
        d_out if d_out is None else _packed(d_out),
    )
    attention: Callable[..., Any] = functools.partial(tv.attention, causal=causal)
    dense = functools.partial(_results, attention, (q, k, v), d_out)
    contest.enter({OURS: lambda: _results(varlen, inputs, packed_d_out), f"{OURS} dense": dense})
    judge = functools.partial(_fault, [_packed(x).float() for x in dense()])
    return {**shape, "flops": flops(shape, train), **contest.run(judge)}
