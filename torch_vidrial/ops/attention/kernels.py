"""The configs of the forward kernel, csrc/vidrial/attention/forward.cuh."""

import dataclasses
from dataclasses import dataclass

import torch

from torch_vidrial.jit import Target
from torch_vidrial.tuning.space import choices

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

ROWS_PER_WARPGROUP = 64
TABLE_HEAD_SIZES = (64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    head_size: int  # both sizes are rounded up to 16; TMA fills the rest with zeros
    value_size: int
    causal: bool
    aligned_output: bool  # whether the output's rows are multiples of 16 bytes


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 3, 1)
    key_tile: int = choices(128, 64, 80, 96, 112, 160, 176, 192)
    stages: int = choices(2, 3)
    query_stages: int = choices(1, 2)
    queries_in_registers: bool = choices(False, True)
    staged_output: bool = choices(False, True)
    overlap: bool = choices(True, False)
    take_turns: bool = choices(True, False)
    group_mib: int = choices(16, 4)
    late_wait: bool = choices(True)
    lazy: bool = choices(True)


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return spec.aligned_output or not tuning.staged_output


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    return Tuning(key_tile=128 if max(spec.head_size, spec.value_size) <= 128 else 64)


def table_spec(spec: Spec) -> Spec:
    """The Spec in the shipped table whose configs this one borrows: the next larger in size."""
    size = next(n for n in TABLE_HEAD_SIZES if n >= max(spec.head_size, spec.value_size))
    return dataclasses.replace(
        spec, dtype=torch.bfloat16, head_size=size, value_size=size, aligned_output=True
    )
