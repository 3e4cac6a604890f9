"""What bodies in Python share: their own compilers and launchers do the rest."""

import abc
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torch_vidrial.jit import workers
from torch_vidrial.jit.bodies import sources
from torch_vidrial.jit.bodies.interface import Runnable
from torch_vidrial.jit.call import Call, leaves, tensors_in
from torch_vidrial.jit.compile_error import CompileError
from torch_vidrial.jit.program import Program
from torch_vidrial.jit.target import Target


class PythonBody(abc.ABC):
    language: str
    compiles_in_threads: bool

    def __init__(self, name: str, function: Any) -> None:
        self.name, self.function = name, function
        self.parameters = inspect.signature(sources.undecorated(function)).parameters

    @functools.cached_property
    def _digest(self) -> str:
        return sources.digest(self.function)

    def digest(self) -> str:
        return self._digest

    def programs(self, spec: Any, tunings: Iterable[Any], gpu: Target) -> list[Program]:
        return []

    @abc.abstractmethod
    def unsupported_reason(self, gpu: Target) -> str | None: ...

    @abc.abstractmethod
    def build(
        self, call: Call[Any], tuning: Any, gpu: Target, guesses: Iterable[Program] = ()
    ) -> Runnable: ...

    def build_many(
        self, call: Call[Any], tunings: Sequence[Any], gpu: Target
    ) -> Generator[Runnable | CompileError, None, None]:
        def attempt(tuning: Any) -> Runnable | CompileError:
            try:
                return self.build(call, tuning, gpu)
            except CompileError as error:
                return error

        # The first also starts up the compiler, which threads would race to do.
        alone = 1 if self.compiles_in_threads else len(tunings)
        yield from map(attempt, tunings[:alone])
        pool = ThreadPoolExecutor(workers.cores())
        try:
            yield from pool.map(attempt, tunings[alone:])
        finally:
            pool.shutdown(cancel_futures=True)  # and waits, or they would disturb the timing

    def fields_for(self, spec: Any, tuning: Any, options: Collection[str] = ()) -> dict[str, Any]:
        """Those that the function or its launch takes. Others may serve the plan alone."""
        fields = [
            (f.name, getattr(x, f.name)) for x in (spec, tuning) for f in dataclasses.fields(x)
        ]
        if len(names := [name for name, _ in fields]) != len(set(names)):
            raise TypeError(
                f"the Spec and the Tuning of {self.name} both have {max(names, key=names.count)}"
            )
        return {name: x for name, x in fields if name in self.parameters or name in options}

    def check_arguments(self, call: Call[Any], given: Collection[str]) -> list[str]:
        """The names of the call's arguments: the first parameters, before those that we give."""
        names = list(self.parameters)
        taken, rest = names[: len(call.arguments)], names[len(call.arguments) :]
        lacking = [n for n in rest if self.parameters[n].default is inspect.Parameter.empty]
        if lacking := [name for name in lacking if name not in given]:
            raise TypeError(
                f"the body of {self.name} takes {lacking[0]}, which is neither among the "
                f"{len(call.arguments)} arguments of its Call nor a field of its Spec or Tuning"
            )
        if len(own := [name for name in taken if name not in given]) < len(call.arguments):
            raise TypeError(
                f"the Call of {self.name} has {len(call.arguments)} arguments, "
                f"but its body takes {', '.join(own) or 'none'} before its config"
            )
        return taken

    def check_device(self, call: Call[Any], device: int) -> None:
        for x in tensors_in(leaves(call.arguments)):
            if x.get_device() != device:
                place = torch.device("cuda", device) if device >= 0 else "the CPU"
                raise ValueError(f"{self.name} runs on {place}, but has an argument on {x.device}")

    @contextlib.contextmanager
    def compiling(self, spec: Any, tuning: Any) -> Iterator[None]:
        """Tracing runs the author's Python, which may raise anything."""
        try:
            yield
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            log, config = str(error), f"{spec!r}\n{tuning!r}"
            log += "" if str(cause) in log else f"\n{cause}"
            raise CompileError(self.name, config, log, self.summary_of(cause)) from error

    def summary_of(self, error: BaseException) -> str:
        """One line, without the excerpt of the source that both compilers add."""
        own = getattr(error, "error_message", None) or getattr(error, "message", None)
        return f"{type(error).__name__}: {' '.join(str(own or error).split())}"
