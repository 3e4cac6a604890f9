"""Sweeps in a worker process, so that a config that hangs or faults costs only itself.

Either one ends the worker. A new worker then repeats the sweep without that config, from the cache.
"""

import multiprocessing
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from torch_vidrial.cli import naming
from torch_vidrial.tuning import space
from torch_vidrial.tuning.sweep import Outcome, Sweep, Watcher, sweep, undisturbed


class _Reporter(Watcher):
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def planned(self, configs: int) -> None:
        self._pipe.send(("planned", configs))

    def running(self, tuning: Any | None) -> None:
        self._pipe.send(("running", None if tuning is None else space.fields_of(tuning)))

    def checked(self) -> None:
        self._pipe.send(("checked", None))


def _serve(kernel_name: str, pipe: Connection) -> None:
    try:
        kernel = naming.load_kernel(kernel_name)
        while True:
            case, known_bad, seconds = pipe.recv()
            with undisturbed(torch.cuda.current_device()):
                torch.manual_seed(0)
                result = sweep(
                    kernel,
                    kernel.example_inputs("cuda", case),
                    _Reporter(pipe),
                    deadline=time.monotonic() + seconds,
                    known_bad=known_bad,
                    with_peers=True,
                )
            pipe.send(("done", result))
    except EOFError:  # the parent is gone
        pass
    except Exception as error:
        pipe.send(("failed", (str(error).partition("\n")[0], traceback.format_exc())))


class IsolatedSweeper:
    """`patience` is the seconds after which a config that is still running counts as hung."""

    def __init__(self, kernel_name: str, patience: float) -> None:
        self._kernel_name, self._patience = kernel_name, patience
        self._worker: tuple[Any, Connection] | None = None

    def sweep(self, case: Mapping[str, Any], seconds: float, watcher: Watcher) -> Sweep:
        known_bad: list[Outcome] = []
        while True:
            result = self._attempt((case, known_bad, seconds), watcher)
            if isinstance(result, Sweep):
                return result
            known_bad.append(result)
            self.close()

    def close(self) -> None:
        if self._worker:
            process, pipe = self._worker
            process.kill()
            process.join()
            pipe.close()
        self._worker = None

    def _pipe(self) -> Connection:
        if self._worker is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._kernel_name, theirs), daemon=True)
            process.start()
            theirs.close()  # or the worker's death would not end the pipe
            self._worker = process, ours
        return self._worker[1]

    def _attempt(self, request: tuple[Any, ...], watcher: Watcher) -> Sweep | Outcome:
        """The finished sweep, or the config that ended it."""
        pipe, running = self._pipe(), None
        pipe.send(request)
        while True:
            if running is not None and not pipe.poll(self._patience):
                return Outcome(running, "hangs", f"still running after {self._patience:g} s")
            try:
                kind, content = pipe.recv()
            except (EOFError, ConnectionError):
                kind, content = "failed", ("the process died",) * 2
            if kind == "done":
                assert isinstance(content, Sweep)
                return content
            if kind == "failed":
                if running is None:
                    raise naming.UsageError(f"the sweep failed outside any config:\n{content[1]}")
                return Outcome(running, "faults", content[0])
            if kind == "running":
                running = content
            elif kind == "planned":
                watcher.planned(content)
            else:
                watcher.checked()
