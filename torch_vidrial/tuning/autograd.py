"""Autograd functions that run inside the dispatcher, and so under torch.func too."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from torch_vidrial import fallback, jit
from torch_vidrial.tuning.call import tensors_in
from torch_vidrial.tuning.definition import Definition


class Function(_SingleLevelFunction):
    """May run inside the dispatcher, where torch.func has peeled off one of its transforms."""

    @classmethod
    def call(cls, *inputs: Any) -> list[Tensor]:
        with enable_single_level_autograd_function():
            return list(cls.apply(*inputs))  # type: ignore[attr-defined]


def below_autograd(op: Callable[..., Any], *inputs: Any) -> Any:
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


def _lengths(values: Sequence[Any]) -> list[int | None]:
    """Of the lists of tensors among them. Autograd sees only the tensors that are not in lists."""
    return [len(x) if isinstance(x, list) and tensors_in(x) else None for x in values]


def _flattened(values: Sequence[Any], lengths: Sequence[int | None]) -> tuple[Any, ...]:
    flat: list[Any] = []
    for x, length in zip(values, lengths, strict=True):
        flat += [x] if length is None else [None] * length if x is None else x
    return tuple(flat)


def _unflattened(flat: Sequence[Any], lengths: Sequence[int | None]) -> tuple[Any, ...]:
    items = iter(flat)
    return tuple(next(items) if n is None else list(itertools.islice(items, n)) for n in lengths)


@dataclasses.dataclass(slots=True)
class _Structure:
    """Of one call. It goes into the autograd function as its last input."""

    inputs: list[int | None]
    results: Sequence[int | None] = ()
    returns_tuple: bool = False


def with_backward(kernel: Definition, op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, differentiated by the kernel's `backward` and `setup_context`.

    They are called as by torch.library.register_autograd, which itself fails under torch.func and
    gives a zero tangent in forward mode.
    """

    def as_the_op(context: Any, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        flat = context.needs_input_grad
        context.needs_input_grad = _unflattened(flat, context._vidrial_structure.inputs)
        try:
            return function(*args, **named)
        finally:
            context.needs_input_grad = flat

    def forward(ctx: Any, *flat: Any) -> tuple[Any, ...]:
        structure = ctx._vidrial_structure = flat[-1]
        inputs = _unflattened(flat, structure.inputs)
        result = below_autograd(op, *inputs)
        if kernel.setup_context:
            as_the_op(ctx, kernel.setup_context, ctx=ctx, inputs=inputs, output=result)
        structure.returns_tuple = isinstance(result, tuple)
        results = result if structure.returns_tuple else (result,)
        structure.results = _lengths(results)
        return _flattened(results, structure.results)

    def backward(ctx: Any, *flat: Tensor | None) -> tuple[Any, ...]:
        assert kernel.backward
        structure = ctx._vidrial_structure
        found = as_the_op(ctx, kernel.backward, ctx, *_unflattened(flat, structure.results))
        found = found if isinstance(found, tuple) else (found,)
        given, count = len(found), len(structure.inputs)
        # It may leave out the last ones, where those are not needed.
        padded = (*found, *[None] * count)[:count]
        gradients = _flattened(padded, structure.inputs)
        listed = len(_flattened(padded[:given], structure.inputs[:given]))
        if any(ctx.needs_input_grad[listed:]) or any(x is not None for x in found[count:]):
            raise RuntimeError(
                f"the backward of {kernel.name} returned {given} gradients for {count} inputs"
            )
        return *gradients, None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(kernel.name.replace("::", "_"), (Function,), methods)

    def differentiate(*inputs: Any) -> Any:
        structure = _Structure(_lengths(inputs))
        flat = function.call(*_flattened(inputs, structure.inputs), structure)
        results = _unflattened(flat, structure.results)
        return results if structure.returns_tuple else results[0]

    return differentiate


def in_backward_of_a_transform() -> bool:
    """torch.func.grad records its backward pass, whether or not a second derivative follows."""
    return torch._C._are_functorch_transforms_active() and torch._C._current_graph_task_id() >= 0


def with_backward_of_reference(kernel: Definition, op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, which falls back only if a gradient of its results is in fact asked for."""

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.lengths = _lengths(inputs)
        save(ctx, _flattened(inputs, ctx.lengths))

    def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        flat, needed = saved(ctx), _flattened(ctx.needs_input_grad, ctx.lengths)
        cotangents = d_results[0] if isinstance(d_results[0], list) else d_results
        given = {place: x for place, x in enumerate(cotangents) if x is not None}
        if not given:
            return (None,) * len(ctx.lengths)
        if jit.on_gpu(tensors_in(flat)[0]):
            fallback.announce(kernel.name, "gradients are needed, and it has no backward kernel")

        def formula(*leaves: Tensor) -> list[Tensor]:
            leaf = iter(leaves)
            inputs = [next(leaf) if need else x for x, need in zip(flat, needed, strict=True)]
            results = tensors_in(kernel.reference(*_unflattened(inputs, ctx.lengths)))
            return [results[place].to(x.dtype) for place, x in given.items()]

        pull_back = torch.func.vjp(formula, *itertools.compress(flat, needed))[1]
        found = iter(pull_back(list(given.values())))
        return _unflattened([next(found) if need else None for need in needed], ctx.lengths)

    derived = dataclasses.replace(kernel, backward=backward, setup_context=setup_context)
    return with_backward(derived, op)
