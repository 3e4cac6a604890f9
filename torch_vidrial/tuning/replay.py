"""Repeating a call's launches from C++, when its inputs differ only in their addresses.

Checking and planning a small call take longer than its kernel. So the first call with each set of
layouts and numbers is recorded, and later ones only allocate and launch. A recording is dropped if
a kernel reads memory that is neither an input nor written by a recorded kernel.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import _launcher, fallback
from torch_vidrial.tuning import autotune
from torch_vidrial.tuning.recording import Recording


class _Thread(threading.local):
    recording: Recording | None = None


this_thread = _Thread()
_every: list[_launcher.Replays] = []


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that depends only on its inputs' layouts and numbers, and on no other state.

    It must not write with PyTorch to an input, nor to a tensor that a kernel writes.
    """
    if fallback.toolchain_gap():
        return function
    # The allocator of Inductor's own code, which takes half the time of torch.empty_strided.
    allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    replays = _launcher.Replays(
        (Tensor, torch.nn.Parameter),
        torch._C._cuda_getDevice,
        torch._C._cuda_getCurrentRawStream,
        allocate,
    )
    _every.append(replays)

    def run(*inputs: Any) -> Any:
        result = False if autotune.sessions or this_thread.recording else replays.run(inputs)
        if result is False:
            return function(*inputs)
        if result is not None:
            return result
        recording = this_thread.recording = Recording(inputs)
        try:
            result = function(*inputs)
        finally:
            this_thread.recording = None
        replays.add(inputs, recording.replay_for(result))
        return result

    return run


def forget_all() -> None:
    """For when a call may get another config than before."""
    for replays in _every:
        replays.clear()
