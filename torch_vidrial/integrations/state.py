"""Which of this thread's SDPA calls the patch takes."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import interceptors

NONE, WITHOUT_DROPOUT, ALL = range(3)

patches: set[object] = set()


class _Pin(NamedTuple):
    calls: int
    ignored: list[Any]  # the interceptors that were there already
    graph_task: int


class _Thread(threading.local):
    pin: _Pin | None = None


_thread = _Thread()


def _ambient() -> list[Any]:
    bound = vars(F)["scaled_dot_product_attention"]
    # Anything but PyTorch's own is another's patch.
    return interceptors.ambient() + ([] if bound == _torch_compat.sdpa else [bound])


def _can_follow(graph_task: int) -> bool:
    """Another library's checkpoint runs a block in an autograd.Function's forward, where forward
    mode is off, and again within a backward. Either run may lie outside the patch."""
    in_function = not (_torch_compat.forward_grad_enabled() or torch.is_inference_mode_enabled())
    return not in_function and _torch_compat.graph_task_id() == graph_task


def _taken() -> int:
    """All that Dynamo cannot trace."""
    calls, ignored, graph_task = _thread.pin or (ALL if patches else NONE, [], -1)
    if calls == NONE or any(x not in ignored for x in _ambient()):
        return NONE
    return calls if _can_follow(graph_task) else WITHOUT_DROPOUT


@_torch_compat.constant_under_compile
def why_not_taken() -> str:
    calls, ignored, _ = _thread.pin or (ALL if patches else NONE, [], -1)
    found = [x for x in _ambient() + interceptors.function_modes() if x not in ignored]
    if calls == NONE or not found:
        return "tv.patch_sdpa() is not on"
    if isinstance(found[0], tuple):
        return "the program has turned one of PyTorch's back ends off"
    return f"{getattr(found[0], '__qualname__', type(found[0]).__name__)} may look for the call"


def in_checkpoint() -> bool:
    """Whether a pin, or one that saved-tensor hooks may lead to, holds this call to `taken()`."""
    return _thread.pin is not None or bool(_torch_compat.top_saved_tensors_hooks(True))


@contextlib.contextmanager
def _pinned(calls: int, ignored: list[Any]) -> Iterator[None]:
    outer, _thread.pin = _thread.pin, _Pin(calls, ignored, _torch_compat.graph_task_id())
    try:
        # With forward mode on, an autograd.Function within the block differs from one around it.
        with _torch_compat.set_forward_grad_enabled(not torch.is_inference_mode_enabled()):
            yield
    finally:
        _thread.pin = outer


def pinned(calls: int) -> contextlib.AbstractContextManager[None]:
    """Repeats an earlier `taken()` in this thread, whatever has begun or ended since."""
    return _pinned(calls, _ambient() + interceptors.function_modes())


def within_block() -> contextlib.AbstractContextManager[None]:
    """For a `with patch_sdpa()`. Any checkpoint around it will run that statement again too."""
    pin, hooks = _thread.pin, interceptors.pack_hooks()
    if pin is None and not hooks and _can_follow(-1):
        return contextlib.nullcontext()
    return _pinned(ALL, hooks + (pin.ignored if pin else []))


@_torch_compat.constant_under_compile
def _taken_while_tracing(guarded: int) -> int:
    """Unlike `guarded`, it sees an `sdpa_kernel` within the compiled function."""
    return _taken()


def __getattr__(name: str) -> int:
    """Dynamo guards on a module's attribute by reading it again before each compiled call."""
    if name == "guarded":
        return _taken()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_this_module = sys.modules[__name__]


def taken() -> int:
    """The calls to take now, if their tensors allow it."""
    if torch.compiler.is_dynamo_compiling():
        calls = _taken_while_tracing(_this_module.guarded)
        return NONE if interceptors.function_modes() else calls
    for mode in interceptors.function_modes():
        if _thread.pin is None or mode not in _thread.pin.ignored:
            return NONE
    return _taken()
