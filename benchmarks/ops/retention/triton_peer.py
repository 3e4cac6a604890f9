"""The Triton kernels of the `retention` package, and a quick way to have them compiled.

Their first call would compile some 300 configs one after another. Here worker processes compile
them into Triton's cache, without a GPU. The package then tunes over all of them as it always does,
and stores the timings in the same cache, as */*.autotune.json.
"""

import functools
import importlib.metadata
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ops.retention.work import TOKENS, Work

NAME, CHUNK_SIZE = "Triton", 1024


def version() -> str | None:
    """None if the package is not installed."""
    try:
        return ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("retention", "triton"))
    except importlib.metadata.PackageNotFoundError:
        return None


def power_retention(q: Tensor, k: Tensor, v: Tensor, log_g: Tensor) -> Tensor:
    import retention

    return retention.power_retention(q, k, v, log_g, deg=2, chunk_size=CHUNK_SIZE)


def _train_at_each(contexts: Iterable[int], device: str) -> None:
    # The length is in no tuning key, so whichever context comes first is the one that is tuned for.
    for context in sorted(contexts, reverse=True):
        Work(TOKENS // context, context, device).training(power_retention)


@functools.cache
def _compilations(target: Any, contexts: tuple[int, ...]) -> list[Callable[[], object]]:
    """What the package would launch: each config of an untuned kernel, the winner of a tuned one.

    For a worker only, since it leaves the process unable to launch, and with made-up winners.
    """
    from triton.runtime import Autotuner, JITFunction, driver
    from triton.runtime.cache import FileCacheManager

    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    found: list[Callable[[], object]] = []
    run = JITFunction.run

    def note_launch(kernel: Any, *arguments: Any, **named: Any) -> None:
        found.append(functools.partial(run, kernel, *arguments, **named | {"warmup": True}))

    def note_config(tuner: Any, *arguments: Any, config: Any, **named: Any) -> list[float]:
        note_launch(tuner.fn, *arguments, **named, **config.all_kwargs())
        return [0.0]

    with (
        mock.patch.object(JITFunction, "run", note_launch),
        mock.patch.object(Autotuner, "_bench", note_config),
        mock.patch.object(FileCacheManager, "put"),  # or the made-up timings would be stored
    ):
        _train_at_each(contexts, "meta")
    return found


def _count(target: Any, contexts: tuple[int, ...]) -> int:
    return len(_compilations(target, contexts))


def _compile(target: Any, contexts: tuple[int, ...], index: int) -> bool:
    try:
        _compilations(target, contexts)[index]()
    except Exception:  # the package's tuner will meet the same error, and decides what it means
        return False
    return True


def _compile_in_parallel(target: Any, contexts: tuple[int, ...]) -> None:
    workers, start = len(os.sched_getaffinity(0)), time.perf_counter()
    print(f"Compiling the {NAME} peer in {workers} processes.", flush=True)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        # Asking each worker starts them all at once.
        count = max(pool.map(_count, [target] * workers, [contexts] * workers))
        compiled = sum(pool.map(functools.partial(_compile, target, contexts), range(count)))
    print(f"{compiled} of {count} compiled in {time.perf_counter() - start:.0f} s.", flush=True)


def compile_kernels(contexts: Iterable[int]) -> None:
    """Launches nothing, so it may run beside other work on the GPU."""
    import triton

    target, cache = triton.runtime.driver.active.get_current_target(), Path(triton.knobs.cache.dir)
    marks = {n: cache / f"{version()}, sm_{target.arch}, context {n}.compiled" for n in contexts}
    if missing := tuple(context for context, mark in marks.items() if not mark.exists()):
        _compile_in_parallel(target, missing)
        for context in missing:
            marks[context].touch()


def tune(contexts: Iterable[int]) -> None:
    """Needs the GPU to itself, or the peer would be left with winners picked by noise."""
    start = time.perf_counter()
    _train_at_each(contexts, "cuda")
    torch.cuda.synchronize()
    print(
        f"The {NAME} peer was tuned and loaded in {time.perf_counter() - start:.0f} s.", flush=True
    )
