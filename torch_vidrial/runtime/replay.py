"""Repeating a call's launches from C++, at any sizes for which its trace holds.

Checking and planning a small call in Python take far longer than its kernel. So the first call of
each kind is traced, and the launcher then only checks the guards, allocates and launches.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torch_vidrial import _launcher, _torch_compat, settings
from torch_vidrial.emulator.context import this_thread
from torch_vidrial.jit.call import leaves, tensors_in
from torch_vidrial.runtime import lowering, reporting
from torch_vidrial.tuning import autotune

# Calls that never repeat, as with a new float each time, must not each pay for a trace.
_FREE_TRACES, _MISSES_A_TRACE = 256, 32
_every: weakref.WeakSet["Replayed"] = weakref.WeakSet()


class Replayed:
    """A function of a tuple of inputs, which depends on their layouts and numbers alone.

    With a float32 tensor among them, it may also depend on whether TF32 is allowed. `finish` does
    after a replay what the function does besides allocating and launching.
    """

    def __init__(self, function: Callable[[Any], Any], finish: lowering.Finish = None) -> None:
        self._function, self._finish, self._misses = function, finish, 0
        types = torch.Tensor, torch.nn.Parameter
        self.replays, self._tf32_replays = (
            _launcher.Replays(types, _torch_compat.cuda_device, _torch_compat.cuda_stream)
            for _ in range(2)
        )
        self._has_float32 = False  # until then, no call pays for reading the setting
        _every.add(self)

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        result = self.attempt(inputs, self._function)
        return self._function(inputs) if result is False else result

    def attempt(
        self,
        inputs: tuple[Any, ...],
        function: Callable[[Any], Any],
        attach: lowering.Finish = None,
    ) -> Any:
        """The result, or False if the call must be planned in Python.

        Inputs that need gradients come with their own `function`, and a way to `attach` those.
        """
        if autotune.sessions or reporting.sessions:
            return False
        call = inputs, this_thread.number, attach is not None
        result = self.current().run(*call)
        if result is None:
            self._misses += 1
            if self._misses <= _FREE_TRACES or self._misses % _MISSES_A_TRACE == 0:
                if any(x.dtype == torch.float32 for x in tensors_in(leaves(inputs))):
                    self._has_float32 = True
                replays = self.current()
                replays.add(*call, lowering.replay_of(function, inputs, attach or self._finish))
                result = replays.run(*call)
        return False if result is None else result

    def current(self) -> _launcher.Replays:
        return self._tf32_replays if self._has_float32 and settings.allows_tf32() else self.replays

    def forget(self) -> None:
        self.replays.clear()
        self._tf32_replays.clear()
        self._misses = 0


def forget_all() -> None:
    """For when a call may get another config than before."""
    for replayed in _every:
        replayed.forget()
