"""When an eager call may skip PyTorch's dispatcher.

Going from Python to the dispatcher and back takes as long as all the rest of a call. So a call that
the dispatcher would hand unchanged to the kernel, with nobody watching, goes there directly.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import _torch_compat as compat
from torch_vidrial.jit import on_gpu
from torch_vidrial.runtime import reporting
from torch_vidrial.tuning import autotune

_TYPES: dict[str, set[type]] = {
    "Tensor": {Tensor, torch.nn.Parameter},
    "int": {int},
    "float": {float},
    "bool": {bool},
    "str": {str},
    "List[int]": {list},
}
# Dispatch modes, torch.func and tracing each add a key to these. Inference mode removes one.
_BACKEND = torch.DispatchKeySet(torch.DispatchKey.BackendSelect)
_USUAL_KEYS = {_BACKEND.raw_repr(), _BACKEND.add(torch.DispatchKey.ADInplaceOrView).raw_repr()}
_AUTOGRAD = torch.DispatchKey.AutogradFunctionality


def unobserved() -> bool:
    """Whether no mode, transform, profiler, report or tuning session would want to see a call."""
    return not (
        autotune.sessions
        or reporting.sessions
        or compat.in_forward_mode()
        or compat.function_mode_enabled()
        or compat.profiler_enabled()
        or compat.included_keys().raw_repr() not in _USUAL_KEYS
    )


def records_gradients() -> bool:
    return torch.is_grad_enabled() and not compat.key_is_excluded(_AUTOGRAD)  # as within another op


def needs_gradients(inputs: Sequence[Any]) -> bool:
    return records_gradients() and compat.any_requires_grad(*inputs)


def _exact_types(kind: Any) -> set[type]:
    """Those that the dispatcher neither converts nor refuses."""
    if isinstance(kind, torch.OptionalType):
        return _exact_types(kind.getElementType()) | {type(None)}
    return _TYPES.get(str(kind), set())


class Shortcut:
    def __init__(self, parameters: Sequence[torch.Argument]) -> None:
        self._types = [_exact_types(parameter.type) for parameter in parameters]
        self._tensor_positions = functools.cache(self._find_tensors)

    def applies(self, inputs: Sequence[Any]) -> bool:
        """Whether nothing but autograd, which is the caller's to see to, could want this call."""
        positions = self._tensor_positions(*map(type, inputs))
        if positions is None or not unobserved():
            return False
        for position in positions:
            x = inputs[position]
            # The memory of a lazy tensor does not hold its values, and a wrapper has none. The
            # function that torch.func.vjp returns meets wrappers after their transform has ended.
            if (
                x.is_neg()
                or compat.is_zero_tensor(x)
                or compat.is_transform_wrapper(x)
                or not on_gpu(x)
            ):
                return False
        return True

    def has_usual_types(self, inputs: Sequence[Any]) -> bool:
        return self._tensor_positions(*map(type, inputs)) is not None

    def _find_tensors(self, *types: type) -> list[int] | None:
        """Or None, unless all the types are exact."""
        exact = all(kind in allowed for kind, allowed in zip(types, self._types, strict=False))
        if len(types) > len(self._types) or not exact:
            return None
        return [position for position, kind in enumerate(types) if issubclass(kind, Tensor)]
