"""What the ops with derivatives of their own share."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.tuning import shortcut
from torch_vidrial.tuning.autograd import Function, below_autograd, save, saved

__all__ = ["Function", "below_autograd", "save", "saved", "second_derivative"]


def second_derivative(
    backward_op: Callable[..., list[Tensor]],
    in_pytorch: Callable[..., list[Tensor]],
    announce: Callable[[Tensor, str], None],
) -> type[Function]:
    """Runs a backward op, and differentiates `in_pytorch`, which is the same as a formula."""

    class Gradients(Function):
        @classmethod
        def call(cls, *inputs: Any) -> list[Tensor]:
            if shortcut.in_forward_mode():  # in which the callers take the formula, not the op
                raise NotImplementedError(f"{backward_op} has no forward-mode derivative")
            return super().call(*inputs)

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
            save(ctx, inputs)
            ctx.set_materialize_grads(True)
            return tuple(below_autograd(backward_op, *inputs))

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
            inputs, needed = saved(ctx), ctx.needs_input_grad
            announce(inputs[0], "it has no kernel for a second derivative")

            def formula(*leaves: Tensor) -> list[Tensor]:
                leaf = iter(leaves)
                return in_pytorch(
                    *(next(leaf) if n else x for x, n in zip(inputs, needed, strict=True))
                )

            pull_back = torch.func.vjp(formula, *itertools.compress(inputs, needed))[1]
            found = iter(pull_back(list(cotangents)))
            return tuple(next(found) if need else None for need in needed)

    return Gradients
