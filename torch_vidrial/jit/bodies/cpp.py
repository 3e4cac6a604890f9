"""A struct template in a header, which NVRTC compiles, or GCC for the emulator."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from torch_vidrial.jit import ahead, headers, toolchain
from torch_vidrial.jit.build import build, build_many
from torch_vidrial.jit.call import Call
from torch_vidrial.jit.compile_error import CompileError
from torch_vidrial.jit.launch import Runner
from torch_vidrial.jit.program import Program, Template
from torch_vidrial.jit.target import Target


class CppBody:
    language = "C++"

    def __init__(self, template: Template) -> None:
        self.template = template

    def digest(self) -> str:
        return headers.local_digest(self.template.header)

    def unsupported_reason(self, gpu: Target) -> str | None:
        if gpu.emulated:
            return None
        return toolchain.unsupported_reason(gpu.real_capability or gpu.capability)

    def programs(self, spec: Any, tunings: Iterable[Any], gpu: Target) -> list[Program]:
        return [self.template.program(gpu, spec, tuning) for tuning in tunings]

    def build(
        self, call: Call[Any], tuning: Any, gpu: Target, guesses: Iterable[Program] = ()
    ) -> Runner:
        (program,) = self.programs(call.spec, [tuning], gpu)
        binary = build(program) if gpu.emulated else ahead.build_with(program, guesses)
        return Runner(binary, tuning, gpu)

    def build_many(
        self, call: Call[Any], tunings: Sequence[Any], gpu: Target
    ) -> Generator[Runner | CompileError, None, None]:
        with contextlib.closing(build_many(self.programs(call.spec, tunings, gpu))) as binaries:
            for tuning, binary in zip(tunings, binaries, strict=True):
                yield binary if isinstance(binary, CompileError) else Runner(binary, tuning, gpu)
