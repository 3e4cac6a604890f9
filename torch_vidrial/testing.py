"""Checks that this project's tests and users' own kernels share."""

from collections.abc import Iterable
from typing import Any

import torch

from torch_vidrial.jit.call import first_tensor
from torch_vidrial.runtime.kernel import Kernel
from torch_vidrial.tuning import space
from torch_vidrial.tuning.accuracy import Bound, input_scale
from torch_vidrial.tuning.sweep import Watcher, checked_configs, undisturbed
from torch_vidrial.tuning.tf32 import at_matmul_precision
from torch_vidrial.tuning.trial import Trial

__all__ = ["assert_accurate", "at_matmul_precision", "check_configs", "poison_free_memory"]


def assert_accurate(
    actual: torch.Tensor, *, exact: torch.Tensor, plain: torch.Tensor, inputs: Iterable[object] = ()
) -> None:
    """Holds `actual` to the accuracy bound.

    `exact` is the formula in float64, and `plain` the same formula in the inputs' dtype.
    """
    if violation := Bound(exact, plain, actual.dtype, input_scale(inputs)).violation(actual):
        raise AssertionError(violation)


def check_configs(kernel: Kernel, *inputs: Any, tunings: Iterable[Any] | None = None) -> int:
    """Checks every config of a sweep, or just `tunings`, against the reference. Returns how many.

    Each runs on copies of the inputs, with poisoned outputs and guard bands around every tensor.
    """
    with undisturbed(first_tensor(inputs).get_device()):
        trial = Trial(kernel.definition, inputs)
        if tunings is None:
            tunings = kernel.definition.tunings(trial.call.spec, trial.gpu)
        chosen = list(tunings)
        failures = [
            f"\n  {space.label(tuning)}: {outcome.status}: {outcome.detail}"
            for tuning, outcome, runner in checked_configs(trial, chosen, Watcher())
            if runner is None
        ]
    if not chosen:
        raise AssertionError(f"{kernel.definition.name} has no config to check for this call")
    if failures:
        raise AssertionError(
            f"{len(failures)} of {len(chosen)} configs failed:" + "".join(failures)
        )
    return len(chosen)


def poison_free_memory(megabytes: int = 256) -> None:
    """Leaves NaNs in the CUDA allocator's free blocks. Fresh memory hides a missing write as 0."""
    if not torch.cuda.is_available():  # in the emulator, all new memory holds them
        return

    def poisoned(size: int) -> torch.Tensor:
        return torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")

    torch.cuda.empty_cache()
    # The allocator serves requests of up to 1 MiB from a pool of their own.
    held = [poisoned(size) for size in (megabytes << 20, *[1 << 20] * 16)]
    place = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
    gaps_between_tensors = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if (segment["device"], segment["stream"]) == place and not any(segment["segment_pool_id"])
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    held += [poisoned(size) for size in gaps_between_tensors]
