"""Programs to binaries, through the cache."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

from torch_vidrial import settings
from torch_vidrial.jit import cache, keep, nvrtc
from torch_vidrial.jit.binary import Binary
from torch_vidrial.jit.program import Program

_Compiler = Callable[[str, str, list[str]], tuple[bytes, str, str]]


class CompileError(RuntimeError):
    def __init__(self, program: Program, log: str) -> None:
        super().__init__(f"{program.name} did not compile with\n{program.config}\n\n{log.strip()}")
        lines = log.strip().splitlines()
        self.first_error = next((line for line in lines if "error" in line), lines[0])


def _build_with(compiler: _Compiler, program: Program) -> Binary:
    key = program.key()
    keep_dir = settings.keep_dir()
    binary = None if keep_dir else cache.load(program.name, key)  # the cache holds no PTX
    if binary is None:
        cubin, ptx, log = compiler(*program.request())
        if not cubin:
            raise CompileError(program, log)
        binary = Binary(program.name, cubin, log)
        if keep_dir:
            keep.write(keep_dir / f"{program.name}-{key}", program, binary, ptx)
        if program.key() == key:  # else a header was edited meanwhile
            cache.save(binary, key)
    return binary


def build(program: Program) -> Binary:
    return _build_with(nvrtc.compile_source, program)


def _compile_in_worker(name: str, source: str, options: list[str]) -> tuple[bytes, str, str]:
    worker = subprocess.run(
        [sys.executable, "-I", nvrtc.__file__],
        input=pickle.dumps((sys.path, (name, source, options))),
        capture_output=True,
        check=False,
    )
    if worker.returncode != 0:
        return b"", "", f"the compiler exited with {worker.returncode}\n{worker.stderr.decode()}"
    result: tuple[bytes, str, str] = pickle.loads(worker.stdout)
    return result


def build_many(programs: Iterable[Program]) -> Generator[Binary | CompileError, None, None]:
    """Builds on every core, and yields in order. Closing the iterator cancels what has not begun.

    NVRTC's front end does not run in parallel threads, so each compile gets a process.
    """

    def attempt(program: Program) -> Binary | CompileError:
        try:
            return _build_with(_compile_in_worker, program)
        except CompileError as error:
            return error

    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        yield from pool.map(attempt, programs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
