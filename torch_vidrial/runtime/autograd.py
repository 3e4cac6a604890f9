"""Autograd functions that run inside the dispatcher, and so under torch.func too.

torch.library.register_autograd can neither ask an op for extra results nor run under torch.func,
and it gives zeros in forward mode.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor

from torch_vidrial import _torch_compat, jit
from torch_vidrial.jit.call import first_tensor, leaves, map_leaves, tensors_in
from torch_vidrial.runtime import fallback

if TYPE_CHECKING:
    from torch_vidrial.runtime.op import Op

# Runs a call that needs gradients, given whether it has come by the eager shortcut.
Differentiate = Callable[[Any, bool], Any]


class Rule(Protocol):
    composite: ClassVar[bool]  # whether its backward is made of public ops

    def bind(self, op: "Op[Any]") -> Differentiate: ...


class _Function(_torch_compat.SingleLevelFunction):
    @classmethod
    def call(cls, *inputs: Any) -> Any:
        """`apply` within the dispatcher, where torch.func has peeled off one of its transforms."""
        with _torch_compat.single_level_functions_allowed():
            return cls.apply(*inputs)


def function_named(op: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(op.replace("::", "_"), (_Function,), methods)


def below_autograd(run: Callable[[Any], Any], p: Any) -> Any:
    # The transforms further out must still record the call, or their derivatives would be zero.
    with _torch_compat.BelowAutograd(), torch.set_grad_enabled(_torch_compat.transforms_active()):
        return run(p)


@contextlib.contextmanager
def with_torch_func() -> Iterator[None]:
    """A dispatch mode calls an op with the keys above its own turned off, torch.func's too."""
    keys, exclude = torch.DispatchKey, _torch_compat.ExcludeKey
    with (
        exclude(keys.FuncTorchDynamicLayerFrontMode, False),
        exclude(keys.FuncTorchDynamicLayerBackMode, False),
        exclude(keys.FuncTorchGradWrapper, False),
    ):
        yield


@with_torch_func()
def pull_back(
    formula: Callable[[Any], Any], values: Any, needed: Sequence[bool], d_results: Sequence[Any]
) -> list[Any]:
    """The gradients of the `needed` values, with None for the others."""
    given = {place: x for place, x in enumerate(d_results) if x is not None}

    def of_needed(*own: Tensor) -> list[Tensor]:
        each = iter(own)
        results = formula(
            [next(each) if need else x for x, need in zip(values, needed, strict=True)]
        )
        return [tensors_in(results)[place].to(x.dtype) for place, x in given.items()]

    vjp = torch.func.vjp(of_needed, *itertools.compress(values, needed))[1]
    found = iter(vjp(list(given.values())))
    return [next(found) if need else None for need in needed]


class _ForwardOnly(_Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[str, Any], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.reason = call[0]
        return tuple(tensors_in(call[1]))

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> None:
        raise NotImplementedError(ctx.reason)


def forward_only(op: "Op[Any]", p: Any, reason: str) -> Any:
    """Inference without `no_grad` works, unless the op mutates. A backward raises."""
    if op.mutates:
        raise NotImplementedError(reason)
    result = below_autograd(op.dispatch, p)
    return like(result, _ForwardOnly.call((reason, result), *leaves(p)))


def like(structure: Any, flat: Sequence[Any]) -> Any:
    each = iter(flat)
    return map_leaves(lambda _: next(each), structure)


def _skeleton(values: Sequence[Any]) -> tuple[Any, ...]:
    """With a list for each list of tensors, since autograd sees only those that are in no list."""
    return tuple([None] * len(x) if isinstance(x, list) and tensors_in(x) else None for x in values)


def _flattened(values: Sequence[Any], skeleton: Sequence[Any]) -> list[Any]:
    pairs = zip(values, skeleton, strict=True)
    return [x for value, own in pairs for x in ([value] if own is None else value or own)]


@dataclass(frozen=True)
class ContextGradient:
    """A `backward` and a `setup_context`, called as by torch.library.register_autograd."""

    backward: Callable[..., Any]
    setup_context: Callable[..., None] | None

    composite: ClassVar[bool] = True

    def bind(self, op: "Op[Any]") -> Differentiate:
        def as_the_op(own: Any, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
            flat = own.needs_input_grad
            own.needs_input_grad = like(own.vidrial_inputs, flat[1:])
            try:
                return function(*args, **named)
            finally:
                own.needs_input_grad = flat

        def forward(ctx: Any, call: tuple[Any, Any], *_: Any) -> tuple[Any, ...]:
            inputs, result = call
            results = result if isinstance(result, tuple) else (result,)
            ctx.vidrial_inputs, ctx.vidrial_results = _skeleton(inputs), _skeleton(results)
            if self.setup_context:
                as_the_op(ctx, self.setup_context, ctx=ctx, inputs=inputs, output=result)
            return tuple(leaves(result))

        def backward(ctx: Any, *flat: Tensor | None) -> tuple[Any, ...]:
            found = as_the_op(ctx, self.backward, ctx, *like(ctx.vidrial_results, flat))
            found, inputs = found if isinstance(found, tuple) else (found,), ctx.vidrial_inputs
            # It may leave out the last ones, where those are not needed.
            left_out = ctx.needs_input_grad[1 + len(leaves(inputs[: len(found)])) :]
            if any(left_out) or any(x is not None for x in found[len(inputs) :]):
                raise RuntimeError(
                    f"the backward of {op.name} returned "
                    f"{len(found)} gradients for {len(inputs)} inputs"
                )
            return None, *_flattened((*found, *[None] * len(inputs))[: len(inputs)], inputs)

        function = function_named(op.name, forward, backward)

        def differentiate(p: Any, shortcut: bool) -> Any:
            result = below_autograd(op.dispatch, p)
            return like(result, function.call((p, result), *_flattened(p, _skeleton(p))))

        return differentiate


@dataclass(frozen=True)
class SecondDerivative:
    """Runs the op, and falls back to its formula only if a gradient is in fact asked for."""

    name: str
    formula: Callable[[Any], Any]
    reason: str = "it has no kernel for a second derivative"

    composite: ClassVar[bool] = False

    def bind(self, op: "Op[Any]") -> Differentiate:
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            flat = _flattened(inputs, _skeleton(inputs))
            ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in flat))
            ctx.others = [None if isinstance(x, Tensor) else x for x in flat]
            ctx.set_materialize_grads(False)

        def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
            pairs, inputs = zip(ctx.saved_tensors, ctx.others, strict=True), ctx.vidrial_inputs
            flat = [other if x is None else x for x, other in pairs]
            if not tensors_in(cotangents := leaves(d_results)):
                return (None,) * len(inputs)
            if jit.on_gpu(first_tensor(flat)):
                fallback.announce(self.name, self.reason)

            def formula(values: Any) -> Any:
                return self.formula(op.params(*like(inputs, values)))

            return like(inputs, pull_back(formula, flat, leaves(ctx.needs_input_grad), cotangents))

        return ContextGradient(backward, setup_context).bind(op)


class NoGradient:
    composite: ClassVar[bool] = False

    def bind(self, op: "Op[Any]") -> Differentiate:
        lazily = SecondDerivative(op.name, op.reference, fallback.NO_BACKWARD).bind(op)

        def differentiate(p: Any, shortcut: bool) -> Any:
            # torch.func.grad records its backward, whether or not a second derivative follows.
            recorded = _torch_compat.transforms_active() and _torch_compat.graph_task_id() >= 0
            return lazily(p, shortcut) if recorded and not op.mutates else op.in_pytorch(p)

        return differentiate
