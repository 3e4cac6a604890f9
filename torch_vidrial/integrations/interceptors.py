"""What would see, replace or steer a call of PyTorch's function, and so must still get it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_vidrial import _torch_compat

_BACK_ENDS: dict[str, list[Callable[[], bool]]] = {
    "sdpa": [
        torch.backends.cuda.flash_sdp_enabled,
        torch.backends.cuda.mem_efficient_sdp_enabled,
        torch.backends.cuda.cudnn_sdp_enabled,
        torch.backends.cuda.math_sdp_enabled,
    ],
    "conv": [lambda: torch.backends.cudnn.enabled],
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _matters(owner: Any) -> bool:
    return not f"{getattr(owner, '__module__', None)}.".startswith(
        _torch_compat.OP_AGNOSTIC_MODULES
    )


def function_modes() -> list[Any]:
    if not _torch_compat.count_function_modes():
        return []
    return [mode for mode in _torch_compat.function_modes() if _matters(type(mode))]


def subclasses(arguments: Iterable[Any]) -> list[Any]:
    return [
        x
        for x in arguments
        if isinstance(x, torch.Tensor) and type(x) not in _PLAIN and _matters(type(x))
    ]


def handlers(arguments: Iterable[Any]) -> list[Any]:
    """The modes and tensors whose `__torch_function__` may look for the function called."""
    tensors = [x for x in subclasses(arguments) if torch.overrides.has_torch_function((x,))]
    return function_modes() + tensors


def pack_hooks() -> list[Any]:
    """PyTorch shows only the innermost pair, so the others are uncovered for a moment."""
    pairs = []
    while pair := _torch_compat.top_saved_tensors_hooks(True):
        pairs.append(pair)
        _torch_compat.pop_saved_tensors_hooks()
    for pair in reversed(pairs):
        _torch_compat.push_saved_tensors_hooks(*pair)
    return [pack for pack, _ in pairs if _matters(pack)]


def ambient(kind: str) -> list[Any]:
    """Dispatch modes, saved-tensor hooks, and a choice of back ends as `sdpa_kernel` makes.

    Hooks may be a checkpoint's, which needs the same tensors saved when it recomputes.
    """
    found = pack_hooks()
    if _torch_compat.count_dispatch_modes():
        found += [mode for mode in _torch_compat.dispatch_modes() if _matters(type(mode))]
    back_ends = tuple([enabled() for enabled in _BACK_ENDS[kind]])
    return found if all(back_ends) else [*found, back_ends]
