"""What the tuner and the runtime need of a kernel's body, in any language."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any, Protocol

from torch_vidrial.jit.call import Call
from torch_vidrial.jit.compile_error import CompileError
from torch_vidrial.jit.program import Program
from torch_vidrial.jit.target import Target


class Runnable(Protocol):
    """One compiled config."""

    @property
    def slowdowns(self) -> list[str]:
        """Such as spills. Some are known only after a launch."""

    def __call__(self, call: Call[Any], device: int) -> Any:
        """Launches on PyTorch's current stream, and returns the call's result."""


class Body(Protocol):
    language: str

    def digest(self) -> str:
        """Of the author's own source."""

    def unsupported_reason(self, gpu: Target) -> str | None: ...

    def programs(self, spec: Any, tunings: Iterable[Any], gpu: Target) -> list[Program]:
        """What worker processes can compile ahead of a call."""

    def build(
        self, call: Call[Any], tuning: Any, gpu: Target, guesses: Iterable[Program] = ()
    ) -> Runnable:
        """It serves every call of this Spec, and may be built during a graph capture."""

    def build_many(
        self, call: Call[Any], tunings: Sequence[Any], gpu: Target
    ) -> Generator[Runnable | CompileError, None, None]:
        """Yields in order. Closing the iterator cancels the rest."""
