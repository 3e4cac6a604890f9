"""While a call waits for its kernel, spare cores compile those that will probably come next.

Their binaries go to the cache and nowhere else. So a wrong or a failed guess has no effect, and
nothing here touches CUDA, as a graph capture requires.
"""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator

import torch

from torch_vidrial import settings
from torch_vidrial.jit import cache, workers
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.build import build, build_in_worker
from torch_vidrial.jit.program import Program

_MOST_WORKERS = 16
_RESERVED_CORES = 2  # for the compile that a call waits for, and for the model
_ROUNDS = 2  # the most guesses that one miss gives each worker
_QUIET_SECONDS = 2.0


def worker_count() -> int:
    """From this process's share of the machine."""
    if (count := settings.compile_workers()) is not None:
        return count
    ranks = settings.local_ranks()
    if ranks is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        ranks = min(torch.distributed.get_world_size(), torch.cuda.device_count())
    return min(max(workers.cores() // (ranks or 1) - _RESERVED_CORES, 0), _MOST_WORKERS)


class _Queue:
    """Its threads are daemons that end when idle. An executor's would hold up the exit."""

    def __init__(self) -> None:
        self._changed, self._threads = threading.Condition(), 0
        self._waiting: list[Program] = []
        self._running: set[Program] = set()
        self._taken: set[Program] = set()  # by a worker or by a call, at any time

    def add(self, programs: Iterable[Program], count: int) -> None:
        """The latest guesses go first, for they know the most."""
        with self._changed:
            new = [x for x in dict.fromkeys(programs) if x not in self._taken][: _ROUNDS * count]
            self._waiting = list(dict.fromkeys([*new, *self._waiting]))
            for _ in range(min(count - self._threads, len(new))):
                threading.Thread(target=self._work, name="vidrial-compile", daemon=True).start()
                self._threads += 1

    def withdraw(self, program: Program) -> None:
        """No worker will begin it."""
        with self._changed:
            self._taken.add(program)
            if program in self._waiting:
                self._waiting.remove(program)

    def wait_for(self, program: Program) -> None:
        with self._changed:
            self._changed.wait_for(lambda: program not in self._running)

    def clear(self) -> None:
        with self._changed:
            self._waiting.clear()

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._threads -= 1
                    return
                self._running.add(program := self._waiting.pop(0))
                self._taken.add(program)
            with contextlib.suppress(Exception):  # a call that needs it will meet the error itself
                build_in_worker(program)
            with self._changed:
                self._running.remove(program)
                self._changed.notify_all()


class _Notice:
    """One line in a process, once its waits add up to more than a moment."""

    def __init__(self) -> None:
        self._waited, self._given = 0.0, False

    @contextlib.contextmanager
    def waiting(self, count: int) -> Iterator[None]:
        start = time.monotonic()
        timer = threading.Timer(_QUIET_SECONDS - self._waited, self._give, [count])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._waited += time.monotonic() - start

    def _give(self, count: int) -> None:
        if not self._given:
            self._given = True
            how = f"in parallel, up to {count + 1} at a time" if count else "one at a time"
            logging.getLogger("torch_vidrial").warning(
                "torch_vidrial is compiling kernels %s. Later runs take them from %s.",
                *(how, settings.cache_dir()),
            )


_queue, _notice = _Queue(), _Notice()


def _cached(program: Program) -> Binary | None:
    return cache.load(program.name, program.key())


def _useful_workers() -> int:
    """They hand over their binaries through the cache."""
    return 0 if settings.keep_dir() or cache.unwritable_reason() else worker_count()


def start(programs: Iterable[Program], guesses: Iterable[Program]) -> None:
    """If the cache has none of the programs, workers begin on them and on the guesses."""
    if count := _useful_workers():
        with contextlib.suppress(Exception):  # as when no config is valid
            if not any(map(_cached, programs := list(programs))):
                _queue.add([*programs, *guesses], count)


def build_with(program: Program, guesses: Iterable[Program]) -> Binary:
    """`guesses`, the likeliest first, is read only if the cache lacks the program."""
    if not settings.keep_dir() and (binary := _cached(program)):
        return binary
    with _notice.waiting(count := _useful_workers()):
        _queue.withdraw(program)
        if count:
            with contextlib.suppress(Exception):
                _queue.add(guesses, count)
        _queue.wait_for(program)
        return build(program)


def _in_child() -> None:
    global _queue
    _queue = _Queue()  # the parent's threads are gone


os.register_at_fork(after_in_child=_in_child)
atexit.register(lambda: _queue.clear())  # which runs before the workers are killed
