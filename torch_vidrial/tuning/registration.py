"""Registers a kernel with PyTorch's dispatcher: schema, fake implementation and autograd."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch

from torch_vidrial import fallback
from torch_vidrial.tuning.call import Call, tensors_in
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.shortcut import in_forward_mode

# A library's registrations last as long as it does.
_libraries: dict[str, torch.library.Library] = {}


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


def differentiate_in_pytorch(kernel: Definition, *inputs: Any) -> Any:
    """An op with no derivative of its own would silently give none, so PyTorch runs it instead."""
    kernel.plan(*inputs)  # for its checks
    if not tensors_in(inputs)[0].is_cuda:
        return kernel.reference(*inputs)
    if in_forward_mode():  # which PyTorch's fused kernels lack too
        fallback.announce(kernel.name, "it has no forward-mode derivative")
        return kernel.reference(*inputs)
    fallback.announce(kernel.name, "gradients are needed, and it has no backward kernel")
    return (kernel.fallback or kernel.reference)(*inputs)


def register(kernel: Definition, run: Callable[..., Any]) -> torch._ops.OpOverload:
    namespace, name = kernel.name.split("::")
    schema = _schema(kernel)
    if kernel.name in _libraries:  # defined again, as in a notebook
        _libraries.pop(kernel.name)._destroy()
    library = _libraries[kernel.name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    op: torch._ops.OpOverload = getattr(getattr(torch.ops, namespace), name).default
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *inputs: kernel.plan(*inputs).result, lib=library)

    def autograd(keys: Any, *inputs: Any) -> Any:
        if in_forward_mode() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)):
            return differentiate_in_pytorch(kernel, *inputs, *kernel.defaults[len(inputs) :])
        keys = keys & torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            if keys.highestPriorityTypeId() == torch.DispatchKey.CUDA:  # nothing lies between
                return run(*inputs)
            return op.redispatch(keys, *inputs)

    if kernel.backward:
        torch.library.register_autograd(
            op, kernel.backward, setup_context=kernel.setup_context, lib=library
        )
    else:
        library.impl(name, autograd, "Autograd", with_keyset=True)
    return op
