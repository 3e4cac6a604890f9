"""What the ops with derivatives of their own share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction


class Function(_SingleLevelFunction):
    """May run inside the dispatcher, where torch.func has peeled off one of its transforms."""

    @classmethod
    def call(cls, *inputs: Any) -> list[Tensor]:
        with enable_single_level_autograd_function():
            return list(cls.apply(*inputs))  # type: ignore[attr-defined]


def below_autograd(op: Callable[..., Sequence[Tensor]], *inputs: Any) -> Sequence[Tensor]:
    # The transforms further out must still record the call, or their derivatives would be zero.
    transformed = torch._C._are_functorch_transforms_active()
    with torch._C._AutoDispatchBelowAutograd(), torch.set_grad_enabled(transformed):
        return op(*inputs)


def save(ctx: Any, values: Sequence[Any]) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))
    ctx.constants = [None if isinstance(x, Tensor) else x for x in values]
    ctx.set_materialize_grads(False)


def saved(ctx: Any) -> list[Any]:
    return [c if x is None else x for x, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]


def second_derivative(
    backward_op: Callable[..., list[Tensor]],
    in_pytorch: Callable[..., list[Tensor]],
    announce: Callable[[Tensor, str], None],
) -> type[Function]:
    """Runs a backward op, and differentiates `in_pytorch`, which is the same as a formula."""

    class Gradients(Function):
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
