"""Counts where calls run, for `tv.report`."""

import collections
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from torch import fx, nn

from torch_vidrial import _torch_compat

NO_GPU = "its tensors are not on a GPU"


class Calls(NamedTuple):
    """What a line of the report counts."""

    op: str
    caller: str
    reason: str | None  # for which PyTorch ran them. None if our kernels did.


class _Thread(threading.local):
    left_to_pytorch = 0
    explanation: str | None = None


# Not thread-local: autograd runs the backward pass on a thread of its own.
sessions: list[collections.Counter[Calls]] = []
this_thread = _Thread()


def _caller() -> str:
    """The innermost module that is running, or else the line that called into PyTorch or us."""
    frame: FrameType | None = sys._getframe(1)
    outside = ""
    while frame:
        place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(owner, nn.Module) and not isinstance(owner, fx.GraphModule):
            return f"{type(owner).__name__} ({place})"
        package = frame.f_globals.get("__name__", "torch").partition(".")[0]
        if not outside and package not in ("torch", "torch_vidrial"):
            outside = place
        frame = frame.f_back
    return outside


@_torch_compat.constant_under_compile  # which then calls it while tracing
def note(op: str, reason: str | None) -> None:
    if sessions:
        reason, this_thread.explanation = reason and (this_thread.explanation or reason), None
        this_thread.left_to_pytorch += reason is not None
        calls = Calls(
            op, "the backward" if _torch_compat.graph_task_id() != -1 else _caller(), reason
        )
        for session in sessions:
            session[calls] += 1


@_torch_compat.constant_under_compile
def explain_sdpa(reason: str) -> None:
    """For the call of PyTorch's SDPA that comes next, and that would not know why it is made."""
    if sessions:
        this_thread.explanation = reason
