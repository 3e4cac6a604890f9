"""Tuning the calls that a model makes."""

import contextlib
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_vidrial import jit
from torch_vidrial.jit.call import Call
from torch_vidrial.tuning import records, selection, space
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.progress import ProgressBar
from torch_vidrial.tuning.sweep import sweep, undisturbed


class TuningWarning(UserWarning):
    """A config failed, or a call was left untuned."""


def _warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=2)


class Session:
    """What `tv.autotune` yields. `records` holds the winners that it found."""

    def __init__(self, seconds: float, progress: bool) -> None:
        self.records: list[records.Record] = []
        self.untuned = 0
        self._seconds_left, self._progress = seconds, progress
        self._seen: set[Any] = set()
        self._lock = threading.RLock()

    def tune(self, kernel: Definition, inputs: Sequence[Any], call: Call[Any], device: int) -> bool:
        """Tunes this call if it is new, and says whether its record has changed."""
        if kernel.tuning is space.NoTuning or device < 0:  # the emulator's times mean nothing
            return False
        gpu = jit.target_of(device)
        key = (kernel, gpu, call.spec, *call.bucket().values())
        with self._lock, torch.cuda.device(device):
            if key in self._seen or torch.cuda.is_current_stream_capturing():
                return False
            self._seen.add(key)
            choice = selection.choose(kernel, call, gpu)
            if choice.origin == "your record" and choice.record and choice.record.complete:
                return True  # perhaps another process's, and new to this one
            if self._seconds_left <= 0:
                self.untuned += 1
                return False
            start = time.monotonic()
            try:
                return self._sweep(kernel, inputs, call, device, start + self._seconds_left)
            except torch.OutOfMemoryError:
                _warn(
                    f"{kernel.name} is not tuned for {dict(call.sizes)}: the check is out of memory"
                )
                return False
            finally:
                self._seconds_left -= time.monotonic() - start

    def _sweep(
        self, kernel: Definition, inputs: Sequence[Any], call: Call[Any], device: int, until: float
    ) -> bool:
        title = f"{kernel.name} {space.label(call.sizes)}"
        with ProgressBar(title, self._progress) as bar, undisturbed(device):
            result = sweep(kernel, inputs, bar, deadline=until)
        wrong = [o for o in result.outcomes if o.status == "wrong"]
        broken = [o for o in result.outcomes if o.status.startswith("does not")]
        for failed, words in (wrong, "are wrong"), (broken, "do not compile or launch"):
            if listed := "".join(f"\n  {space.label(o.tuning)}: {o.detail}" for o in failed):
                _warn(f"{len(failed)} configs of {title} {words}, and were not chosen:{listed}")
        if result.record is None:
            first = result.outcomes[0]
            raise RuntimeError(
                f"no config of {title} works; the first {first.status}: {first.detail}"
            )
        records.save(result.record)
        self.records.append(result.record)
        return True


# Not thread-local: autograd runs the backward pass on a thread of its own.
sessions: list[Session] = []


@contextlib.contextmanager
def autotune(seconds: float = 300, *, progress: bool = True) -> Iterator[Session]:
    """Tunes each new kernel and shape bucket that runs inside the block, and stores the winners.

    `seconds` is the budget for all sweeps together. Calls during a graph capture are not tuned.
    """
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, not {seconds}")
    session = Session(seconds, progress)
    sessions.append(session)
    try:
        yield session
    finally:
        sessions.remove(session)
    if session.untuned:
        _warn(f"the budget of {seconds} s ran out with {session.untuned} shapes left untuned")
