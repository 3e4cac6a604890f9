"""What would see, replace or steer a call of PyTorch's SDPA, and so must still get it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# The modes, tensor subclasses and hooks of these modules treat our op like any other.
_INDIFFERENT = (
    "torch._dynamo.",
    "torch._export.",
    "torch._functorch.",
    "torch._higher_order_ops.",
    "torch._subclasses.",
    "torch.autograd.graph.",
    "torch.distributed._functional_collectives.",
    "torch.export.",
    "torch.fx.experimental.proxy_tensor.",
    "torch.nested.",
    "torch.nn.attention.bias.",
    "torch.utils._device.",
    "torch.utils.checkpoint.",
)
_BACK_ENDS: tuple[Callable[[], bool], ...] = (
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _matters(owner: Any) -> bool:
    return not f"{getattr(owner, '__module__', None)}.".startswith(_INDIFFERENT)


def function_modes() -> list[Any]:
    if not torch._C._len_torch_function_stack():
        return []
    return [mode for mode in _get_current_function_mode_stack() if _matters(type(mode))]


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
    autograd: Any = torch._C._autograd
    pairs = []
    while pair := autograd._top_saved_tensors_default_hooks(True):
        pairs.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        autograd._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in pairs if _matters(pack)]


def ambient() -> list[Any]:
    """Dispatch modes, saved-tensor hooks, and a choice of back ends as `sdpa_kernel` makes.

    Hooks may be a checkpoint's, which needs the same tensors saved when it recomputes.
    """
    found = pack_hooks()
    if torch._C._len_torch_dispatch_stack():
        found += [mode for mode in _get_current_dispatch_mode_stack() if _matters(type(mode))]
    back_ends = tuple([enabled() for enabled in _BACK_ENDS])
    return found if all(back_ends) else [*found, back_ends]
