"""Registers an op with PyTorch: schema, fake function, autograd, vmap, DTensor and FLOPs."""

import functools
import inspect
import typing
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from torch_vidrial import _torch_compat
from torch_vidrial.runtime import batching, imports
from torch_vidrial.runtime.shortcut import needs_gradients
from torch_vidrial.tuning.definition import check_name

if TYPE_CHECKING:
    from torch_vidrial.runtime.op import Op

# A library's registrations last as long as it does.
_libraries: dict[str, torch.library.Library] = {}


def signature_of(op: str, params: Callable[..., Any], returns: Any) -> inspect.Signature:
    hints, parameters = typing.get_type_hints(params), []
    for name, parameter in inspect.signature(params).parameters.items():
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise TypeError(f"the parameter {name} of {op} must be an ordinary one")
        parameters.append(parameter.replace(annotation=hints.get(name, parameter.empty)))
    return inspect.Signature(
        parameters, return_annotation=None if returns is type(None) else returns
    )


def register(op: "Op[Any]") -> _torch_compat.OpOverload:
    def prototype() -> None:
        pass

    namespace, name = check_name(op.name)
    prototype.__signature__ = op.signature  # type: ignore[attr-defined]
    schema = torch.library.infer_schema(prototype, mutates_args=op.mutates)
    if op.name in _libraries:  # defined again, as in a notebook
        _torch_compat.destroy_library(_libraries.pop(op.name))
    library = _libraries[op.name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    packet = getattr(getattr(torch.ops, namespace), name)
    overload: _torch_compat.OpOverload = packet.default
    dtensors: list[type] = []  # the class, once it is imported

    def fake(*inputs: Any) -> Any:
        op.check(p := op.params(*inputs))
        return op.fake(p)

    def autograd(keys: Any, *inputs: Any) -> Any:
        if (forward_mode := _torch_compat.in_forward_mode()) or needs_gradients(inputs):
            # Dynamo's graphs enter forward mode where we cannot see it, and so would lose the
            # tangent. A graph break is no way out, for Inductor drops those of a graph's inputs.
            if forward_mode and _torch_compat.dynamo_runs_a_node():
                raise RuntimeError(f"{op.name} has no forward-mode derivative under torch.compile")
            # Only a backward that is made of ops can run on DTensors.
            if any(type(x) in dtensors for x in inputs) and not (
                op.gradient and op.gradient.composite
            ):
                return _on_dtensors(op, inputs)
            return op.with_gradients(op.params(*inputs), False)
        keys = keys & _torch_compat.keys_below_autograd
        with _torch_compat.BelowAutograd():
            if keys.highestPriorityTypeId() == torch.DispatchKey.CUDA:  # nothing lies between
                return op.run(op.params(*inputs))
            return overload.redispatch(keys, *inputs)

    def register_dtensor(module: ModuleType) -> None:
        if _libraries[op.name] is library:
            dtensors.append(module.DTensor)
            rule = lambda cls, overload, types, inputs, named: _on_dtensors(op, inputs)  # noqa: E731
            torch.library.register_torch_dispatch(overload, module.DTensor, rule, lib=library)

    def register_flops(module: ModuleType) -> None:
        module.flop_registry.pop(packet, None)
        module.register_flop_formula(packet, get_raw=True)(functools.partial(_flops, op))

    library.impl(name, lambda *inputs: op.run(op.params(*inputs)), "CompositeExplicitAutograd")
    library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(overload, fake, lib=library)
    if any(role.dims for role in op.roles.values()):
        imports.when_imported("torch.distributed.tensor", register_dtensor)
        if not op.mutates:
            torch.library.register_vmap(overload, functools.partial(batching.rule, op), lib=library)
    if op.flops:  # the counter imports Triton, so it is not imported here
        imports.when_imported("torch.utils.flop_counter", register_flops)
    return overload


def _on_dtensors(op: "Op[Any]", inputs: tuple[Any, ...]) -> Any:
    from torch_vidrial.runtime.dtensor import execution

    return execution.run(op, op.params(*inputs))


def _flops(op: "Op[Any]", *inputs: Any, out_val: Any = None, **named: Any) -> int:
    assert op.flops
    return op.flops(op.params(*inputs, **named))
