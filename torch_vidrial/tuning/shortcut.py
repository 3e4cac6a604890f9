"""When an eager call may skip PyTorch's dispatcher.

Going from Python to the dispatcher and back takes as long as all the rest of a call. So a call that
the dispatcher would hand unchanged to the kernel, with nobody watching, goes there directly.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_TYPES: dict[str, set[type]] = {
    "Tensor": {Tensor, torch.nn.Parameter},
    "int": {int},
    "float": {float},
    "bool": {bool},
    "str": {str},
}
# Dispatch modes, torch.func and tracing each add a key to these. Inference mode removes one.
_BACKEND = torch.DispatchKeySet(torch.DispatchKey.BackendSelect)
_USUAL_KEYS = {_BACKEND.raw_repr(), _BACKEND.add(torch.DispatchKey.ADInplaceOrView).raw_repr()}
_AUTOGRAD = torch.DispatchKey.AutogradFunctionality


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def needs_gradients(inputs: Sequence[Any]) -> bool:
    return (
        torch.is_grad_enabled()
        and torch._C._any_requires_grad(*inputs)
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)  # as within another op
    )


def exact_types(op: torch._ops.OpOverload) -> list[set[type]]:
    """For each parameter, the types that the dispatcher neither converts nor refuses."""

    def of(kind: Any) -> set[type]:
        if isinstance(kind, torch.OptionalType):
            return of(kind.getElementType()) | {type(None)}
        return _TYPES.get(str(kind), set())

    return [of(parameter.type) for parameter in op._schema.arguments]


def applies(inputs: Sequence[Any], types: Sequence[set[type]]) -> bool:
    """Whether nothing but autograd, which is the caller's to see to, could want this call."""
    if (
        len(inputs) > len(types)
        or in_forward_mode()
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
        or torch._C._dispatch_tls_local_include_set().raw_repr() not in _USUAL_KEYS
    ):
        return False
    for x, allowed in zip(inputs, types, strict=False):
        if type(x) not in allowed:
            return False
        if Tensor in allowed and x is not None and _needs_dispatch(x):
            return False
    return True


def _needs_dispatch(x: Any) -> bool:
    lazy = x.is_neg() or x._is_zerotensor()  # its memory does not hold its values
    return bool(lazy or not x.is_cuda)
