"""Registers a kernel with PyTorch's dispatcher: schema, fake implementation and autograd."""

import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

import torch

from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.shortcut import in_forward_mode, needs_gradients

# A library's registrations last as long as it does.
_libraries: dict[str, torch.library.Library] = {}
_handed_over: dict[torch._ops.OpOverload, dict[type, Callable[..., Any]]] = {}


def _schema(kernel: Definition) -> str:
    """From the plan's annotations, with Call[T] read as T."""
    hints = typing.get_type_hints(kernel.plan)
    if typing.get_origin(hints.get("return")) is not Call:
        raise TypeError(f"{kernel.name} needs a return annotation such as tv.Call[torch.Tensor]")
    (result,) = typing.get_args(hints["return"])
    parameters = []
    for name, parameter in inspect.signature(kernel.plan).parameters.items():
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise TypeError(f"the parameter {name} of {kernel.name} must be an ordinary one")
        parameters.append(parameter.replace(annotation=hints.get(name, parameter.empty)))

    def prototype() -> None:
        pass

    returns = None if result is type(None) else result
    prototype.__signature__ = inspect.Signature(parameters, return_annotation=returns)  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=kernel.mutates)


def _refuse_if_compiled(op: torch._ops.OpOverload) -> None:
    """Dynamo's graphs enter forward mode where we cannot see it, and so would lose the tangent.

    A graph break is no way out, since Inductor drops the tangents of a graph's inputs.
    """
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo and dynamo.get_current_node() is not None:
        raise RuntimeError(f"{op.name()} has no forward-mode derivative under torch.compile")


def route_gradients(
    library: torch.library.Library,
    op: torch._ops.OpOverload,
    run: Callable[..., Any],
    differentiate: Callable[..., Any],
    hands_over: bool = True,
) -> None:
    """Sends the calls that need a derivative to `differentiate`, and the others on their way.

    Without `hands_over`, `differentiate` gets the calls with tensor subclasses too.
    """
    by_subclass = _handed_over.setdefault(op, {}) if hands_over else {}

    def autograd(keys: Any, *inputs: Any) -> Any:
        if (forward_mode := in_forward_mode()) or needs_gradients(inputs):
            if forward_mode:
                _refuse_if_compiled(op)
            for subclass, other in by_subclass.items():
                if subclass in map(type, inputs):
                    return other(op, *inputs)
            return differentiate(*inputs)
        keys = keys & torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            if keys.highestPriorityTypeId() == torch.DispatchKey.CUDA:  # nothing lies between
                return run(*inputs)
            return op.redispatch(keys, *inputs)

    library.impl(op, autograd, "Autograd", with_keyset=True)


def hand_over(op: torch._ops.OpOverload, subclass: type, run: Callable[..., Any]) -> None:
    """Gives `run(op, *inputs)` the calls with a tensor subclass. It must be differentiable.

    It comes before `route_gradients`, whose fallbacks take only plain tensors.
    """
    _handed_over.setdefault(op, {})[subclass] = run
    torch.library.register_torch_dispatch(
        op, subclass, lambda cls, op, types, inputs, named: run(op, *inputs)
    )


def register(
    kernel: Definition, run: Callable[..., Any], differentiate: Callable[..., Any]
) -> torch._ops.OpOverload:
    namespace, name = kernel.name.split("::")
    schema = _schema(kernel)
    if kernel.name in _libraries:  # defined again, as in a notebook
        _libraries.pop(kernel.name)._destroy()
    library = _libraries[kernel.name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    op: torch._ops.OpOverload = getattr(getattr(torch.ops, namespace), name).default
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *inputs: kernel.plan(*inputs).result, lib=library)
    route_gradients(library, op, run, differentiate, hands_over=not kernel.backward)
    return op
