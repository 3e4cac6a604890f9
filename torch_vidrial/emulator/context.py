"""`tv.emulate`, under which the CPU stands for a GPU."""

import collections
import contextlib
import ctypes
import dataclasses
import itertools
import random
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from torch_vidrial.jit import target

_MOST_MULTIPROCESSORS = 1024
# With this setting, glibc fills new memory with 0xff, which is NaN in every type of float.
_M_PERTURB, _NANS = -6, 0x100


@dataclass(frozen=True)
class Emulation:
    gpu: target.Target
    seeds: random.Random  # one for each launch
    seconds: float


class _Thread(threading.local):
    """Autograd runs the backward pass of CPU tensors on the thread that asks for it."""

    def __init__(self) -> None:  # the Dynamo of PyTorch 2.11 would read a default from the class
        self.emulation: Emulation | None = None
        self.number = 0  # of its GPU, for replays to tell emulated ones apart


this_thread = _Thread()
_numbers: dict[target.Target, int] = collections.defaultdict(itertools.count(1).__next__)


def current() -> Emulation:
    if this_thread.emulation is None:
        raise ValueError("kernels run on CPU tensors only within tv.emulate")
    return this_thread.emulation


@contextlib.contextmanager
def emulate(
    arch: str, *, multiprocessors: int = 132, seed: int = 0, seconds: float = 60
) -> Iterator[target.Target]:
    """Makes this thread's ops on CPU tensors run the kernels of a GPU such as "sm_90".

    `seed` decides the order of blocks, warps and lanes. `seconds` is the most CPU time of a launch.
    """
    if not isinstance(multiprocessors, int) or not 1 <= multiprocessors <= _MOST_MULTIPROCESSORS:
        raise ValueError(
            f"multiprocessors must be from 1 to {_MOST_MULTIPROCESSORS}, not {multiprocessors!r}"
        )
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, not {seconds}")
    gpu = dataclasses.replace(target.named(arch, "", multiprocessors), emulated=True)
    outer, outer_number = this_thread.emulation, this_thread.number
    this_thread.emulation, this_thread.number = (
        Emulation(gpu, random.Random(seed), seconds),
        _numbers[gpu],
    )
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, _NANS)
    try:
        yield gpu
    finally:
        this_thread.emulation, this_thread.number = outer, outer_number
        mallopt(_M_PERTURB, _NANS if outer else 0)
