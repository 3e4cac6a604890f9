"""Which of this thread's calls a patch takes. Each kind of patch has a state of its own."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import interceptors

NONE, WITHOUT_DROPOUT, ALL, ALL_IN_FP8 = range(4)

SDPA, CONV = KINDS = "sdpa", "conv"
_ORIGINALS = {
    SDPA: {"scaled_dot_product_attention": _torch_compat.sdpa},
    CONV: {name: getattr(torch, name) for name in ("conv1d", "conv2d", "conv3d")},
}

# The calls that each takes. The latest decides.
patches: dict[str, dict[object, int]] = {kind: {} for kind in KINDS}


class _Pin(NamedTuple):
    calls: int
    ignored: list[Any]  # the interceptors that were there already
    graph_task: int


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pins: dict[str, _Pin | None] = dict.fromkeys(KINDS)


_thread = _Thread()


def _ambient(kind: str) -> list[Any]:
    # Anything but PyTorch's own is another's patch.
    others = [vars(F)[name] for name, x in _ORIGINALS[kind].items() if vars(F)[name] != x]
    return interceptors.ambient(kind) + others


def _in_force(kind: str) -> _Pin:
    return _thread.pins[kind] or _Pin([NONE, *patches[kind].values()][-1], [], -1)


def _can_follow(graph_task: int) -> bool:
    """Another library's checkpoint runs a block in an autograd.Function's forward, where forward
    mode is off, and again within a backward. Either run may lie outside the patch."""
    in_function = not (_torch_compat.forward_grad_enabled() or torch.is_inference_mode_enabled())
    return not in_function and _torch_compat.graph_task_id() == graph_task


def _taken(kind: str) -> int:
    """All that Dynamo cannot trace."""
    calls, ignored, graph_task = _in_force(kind)
    if calls == NONE or any(x not in ignored for x in _ambient(kind)):
        return NONE
    return calls if _can_follow(graph_task) else WITHOUT_DROPOUT


@_torch_compat.constant_under_compile
def why_not_taken(kind: str) -> str:
    calls, ignored, _ = _in_force(kind)
    found = [x for x in _ambient(kind) + interceptors.function_modes() if x not in ignored]
    if calls == NONE or not found:
        return f"tv.patch_{kind}() is not on"
    if isinstance(found[0], tuple):
        return "the program has turned one of PyTorch's back ends off"
    return f"{getattr(found[0], '__qualname__', type(found[0]).__name__)} may look for the call"


def in_checkpoint() -> bool:
    """Whether a pin, or one that saved-tensor hooks may lead to, holds this call to `taken()`."""
    return _thread.pins[SDPA] is not None or bool(_torch_compat.top_saved_tensors_hooks(True))


@contextlib.contextmanager
def _pinned(calls: int, ignored: list[Any], kind: str) -> Iterator[None]:
    pins = _thread.pins
    outer, pins[kind] = pins[kind], _Pin(calls, ignored, _torch_compat.graph_task_id())
    try:
        # With forward mode on, an autograd.Function within the block differs from one around it.
        with _torch_compat.set_forward_grad_enabled(not torch.is_inference_mode_enabled()):
            yield
    finally:
        pins[kind] = outer


def pinned(calls: int, kind: str = SDPA) -> contextlib.AbstractContextManager[None]:
    """Repeats an earlier `taken()` in this thread, whatever has begun or ended since."""
    return _pinned(calls, _ambient(kind) + interceptors.function_modes(), kind)


def within_block(calls: int, kind: str) -> contextlib.AbstractContextManager[None]:
    """For a `with patch_sdpa()`. Any checkpoint around it will run that statement again too."""
    pin, hooks = _thread.pins[kind], interceptors.pack_hooks()
    if pin is None and not hooks and _can_follow(-1):
        return contextlib.nullcontext()
    return _pinned(calls, hooks + (pin.ignored if pin else []), kind)


@_torch_compat.constant_under_compile
def _taken_while_tracing(guarded: int, kind: str) -> int:
    """Unlike `guarded`, it sees an `sdpa_kernel` within the compiled function."""
    return _taken(kind)


def __getattr__(name: str) -> int:
    """Dynamo guards on a module's attribute by reading it again before each compiled call."""
    if name in KINDS:
        return _taken(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_this_module = sys.modules[__name__]


def taken(kind: str = SDPA) -> int:
    """The calls to take now, if their tensors allow it."""
    if torch.compiler.is_dynamo_compiling():
        calls = _taken_while_tracing(getattr(_this_module, kind), kind)
        return NONE if interceptors.function_modes() else calls
    if any(mode not in _in_force(kind).ignored for mode in interceptors.function_modes()):
        return NONE
    return _taken(kind)
