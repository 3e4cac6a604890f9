"""Tracing a user's function, in eager mode and under torch.compile alike.

Dynamo runs the function on scalar tensors, and so puts its steps and captured tensors into the
model's graph. When that graph is run or traced, our nodes give those steps symbols instead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_vidrial import _torch_compat
from torch_vidrial.runtime import imports
from torch_vidrial.tracing import translate
from torch_vidrial.tracing.recorder import Recording, Symbol

F = TypeVar("F", bound=Callable[..., Any])


def _node(function: F) -> F:
    """Dynamo makes one node of each call."""
    imports.when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(function))
    return function


@_node
def _inputs(what: str, kinds: str, like: Tensor, captured: Sequence[Tensor]) -> tuple[Any, ...]:
    if _torch_compat.dynamo_runs_a_node():
        dtypes = {"f": torch.float32, "i": torch.int64}
        return tuple(like.new_empty((), dtype=dtypes[kind]) for kind in kinds)
    recording = Recording(what, kinds, like.device)
    for x in captured:
        recording.capture(x, again=True)
    return tuple(Symbol(recording, place) for place in range(len(kinds)))


@_node
def _indexed(tensor: Any, *indices: Any) -> Any:
    """A scalar tensor as an index would otherwise be read on the host."""
    if _torch_compat.dynamo_runs_a_node() and any(isinstance(x, Tensor) for x in indices):
        return tensor[tuple(x[None] if isinstance(x, Tensor) else x for x in indices)][0]
    return tensor[indices]


@_node
def _finished(first: Any, result: Any, dtype: torch.dtype) -> Any:
    if isinstance(first, Symbol):
        return translate.traced(first.recording, result, dtype)
    return first.float() + result  # which needs a gradient if a captured tensor does


class _ScalarIndices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            scalars = [isinstance(x, Tensor) and x.dim() == 0 for x in indices]
            if any(scalars):
                return _indexed(args[0], *indices)
        return func(*args, **(kwargs or {}))


def _with_scalar_indices(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    with _ScalarIndices():
        return function(*inputs)


def trace(
    function: Callable[..., Any],
    what: str,
    inputs: str,
    dtype: torch.dtype,
    like: Tensor,
    first: Sequence[Tensor] = (),
) -> Any:
    """A `Traced`, for a function that `takes_traced`. `what` names the function in errors.

    `inputs` has "f" for a float32, which must come first, and "i" for each index. The list of
    captured tensors starts with the `first`.
    """
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {type(function).__name__}")
    if not torch.compiler.is_dynamo_compiling():
        symbols = _inputs(what, inputs, like, first)
        return _finished(symbols[0], function(*symbols), dtype)
    # A symbol cannot pass from one graph to the next.
    with _torch_compat.no_graph_breaks():
        symbols = _inputs(what, inputs, like, first)
        skipped = _torch_compat.skip_guards_on_defaults(False)
        result = _torch_compat.with_side_effects(_with_scalar_indices, function, symbols)
        _torch_compat.skip_guards_on_defaults(skipped)
        return _finished(symbols[0], result, dtype)


def takes_traced(function: F) -> F:
    """For a function whose first argument is a tuple of `Traced` or None, and which gives tensors.

    Dynamo calls it with None for each, and only wants the layouts of the results.
    """

    @functools.wraps(function)
    def node(traced: tuple[Any, ...], *args: Any) -> Any:
        if not (scalars := [x for x in traced if isinstance(x, Tensor)]):
            return function(traced, *args)
        results = function((None,) * len(traced), *args)
        return [x + sum(scalars[1:], scalars[0]).to(x.dtype) for x in results]

    return _node(node)  # type: ignore[return-value]
