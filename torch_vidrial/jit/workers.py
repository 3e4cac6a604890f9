"""Processes that each compile one kernel, since NVRTC's front end runs one thread at a time."""

import atexit
import contextlib
import math
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from subprocess import PIPE

from torch_vidrial.jit import nvrtc, toolchain

_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_live: set[subprocess.Popen[bytes]] = set()
# A fork while a worker starts, as of a DataLoader, would keep its pipes open and us waiting.
_starting = threading.Lock()


def cores() -> int:
    """Those that this process may use. A container may see far more than its quota."""
    visible = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # there is no quota
        quota, period = map(int, _QUOTA.read_text().split())
        return min(visible, math.ceil(quota / period))
    return visible


def compile_source(files: dict[bytes, bytes], options: list[str]) -> tuple[bytes, str, str]:
    request = pickle.dumps((toolchain.current().library, files, options))
    command = [sys.executable, "-I", "-S", nvrtc.__file__]
    with _starting:
        _live.add(worker := subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE))
    try:
        answer, errors = worker.communicate(request)
    finally:
        _live.discard(worker)
    if worker.returncode != 0:
        return b"", "", f"the compiler exited with {worker.returncode}\n{errors.decode()}"
    result: tuple[bytes, str, str] = pickle.loads(answer)
    return result


@atexit.register
def _kill_all() -> None:
    with _starting:
        for worker in list(_live):
            worker.kill()


def _in_child() -> None:
    _live.clear()
    _starting.release()


os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_in_child
)
