"""Programs to binaries, through the cache."""

import functools
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

from torch_vidrial import settings
from torch_vidrial.emulator import compiler as host_compiler
from torch_vidrial.emulator import launch as emulator
from torch_vidrial.jit import cache, keep, nvrtc, toolchain, workers
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.compile_error import CompileError
from torch_vidrial.jit.program import Program, emulator_runtime

_Compiler = Callable[[dict[bytes, bytes], list[str]], tuple[bytes, str, str]]
_starting = threading.Lock()


def _build_with(compiler: _Compiler, program: Program) -> Binary:
    sources = program.read()
    key = program.key(sources)
    keep_dir = None if program.emulated else settings.keep_dir()
    binary = None if keep_dir else cache.load(program.name, key)  # the cache holds no PTX
    if binary is None:
        cubin, ptx, log = compiler(sources.files(), program.options())
        if not cubin:
            raise CompileError.of(program, log)
        binary = Binary(program.name, cubin, log)
        if keep_dir:
            keep.write(keep_dir / f"{program.name}-{key}", program, binary, ptx)
        cache.save(binary, key)
    return binary


@functools.cache
def _start_emulator() -> None:
    emulator.load_runtime(_build_with(host_compiler.compile_source, emulator_runtime()))


def _compiler_for(program: Program, for_gpu: _Compiler) -> _Compiler:
    if not program.emulated:
        return for_gpu
    with _starting:
        _start_emulator()
    return host_compiler.compile_source


def _compile_here(files: dict[bytes, bytes], options: list[str]) -> tuple[bytes, str, str]:
    return nvrtc.compile_source(toolchain.current().library, files, options)


def build(program: Program) -> Binary:
    return _build_with(_compiler_for(program, _compile_here), program)


def build_in_worker(program: Program) -> Binary:
    return _build_with(_compiler_for(program, workers.compile_source), program)


def build_many(programs: Iterable[Program]) -> Generator[Binary | CompileError, None, None]:
    """Builds on every core, and yields in order. Closing the iterator cancels the rest."""

    def attempt(program: Program) -> Binary | CompileError:
        try:
            return build_in_worker(program)
        except CompileError as error:
            return error

    pool = ThreadPoolExecutor(workers.cores())
    try:
        yield from pool.map(attempt, programs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
