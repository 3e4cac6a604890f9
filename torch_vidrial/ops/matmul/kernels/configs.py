"""The configs of the plain, the dual and the grouped GEMM."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers
from torch_vidrial.tuning.space import choices, is_largest

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

# The scratch memory of a split product is planned for tiles up to this size, both ways.
LARGEST_SPLIT_TILE = 128
_STAGES = (4, 3, 5, 6, 8)
_BESIDE_SUMS = 64  # registers


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    transposed_a: bool  # whether M is the contiguous dimension of a
    transposed_b: bool  # whether N is that of b
    aligned_output: bool  # whether its rows are multiples of 16 bytes
    split: bool  # whether several blocks may share a tile's K


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 1)  # each takes 64 rows
    cols: int = choices(256, 192, 128, 64, 32)
    depth: int = choices(64, 128)  # of K, a step
    stages: int = choices(*_STAGES)
    staged_cols: int = choices(128, 64, 32, 0)  # of the output; 0 stores from registers

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups


def shared_bytes(tuning: Tuning) -> int:
    """Pruning needs this before there is a binary to ask."""
    stage = (tuning.rows + tuning.cols) * tuning.depth
    return 2 * (tuning.stages * stage + tuning.rows * tuning.staged_cols) + 1024


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    staged = tuning.staged_cols
    return (
        (
            not staged
            or (gpu.generation.has_tma and spec.aligned_output and tuning.cols % staged == 0)
        )
        and tuning.cols // 2 + _BESIDE_SUMS <= registers.of_consumers(tuning.warpgroups, gpu)
        and (not spec.split or tuning.cols <= LARGEST_SPLIT_TILE)
        and shared_bytes(tuning) <= gpu.shared_bytes
    )


def has_most_stages(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return is_largest(tuning, "stages", lambda other: valid(spec, other, gpu))


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    large = tuning.warpgroups == 2 and tuning.cols >= 128
    usual_staging = 64 if tuning.cols == 192 else min(tuning.cols, 128)
    # A split product writes little, so its stages can have all the shared memory.
    staged_cols = (
        0 if spec.split or not (spec.aligned_output and gpu.generation.has_tma) else usual_staging
    )
    pointless = [
        not has_most_stages(spec, tuning, gpu),
        tuning.staged_cols != staged_cols,
        tuning.depth > 64 and large,
        tuning.cols == 192 and not large,
        tuning.cols == 32 and tuning.warpgroups > 1,
    ]
    return not any(pointless)


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    cols, most = (64, 8) if spec.split else (128, 6)
    staged_cols = 128 * (gpu.generation.has_tma and spec.aligned_output and not spec.split)
    tunings = (
        Tuning(2, cols, 64, n, staged_cols) for n in sorted(_STAGES, reverse=True) if n <= most
    )
    return next(tuning for tuning in tunings if valid(spec, tuning, gpu))


def table_spec(spec: Spec) -> Spec:
    """The operands' orders hardly change which config is best."""
    return Spec(torch.bfloat16, False, True, True, spec.split)


# For `tv.kernel`.
OPTIONS: dict[str, Any] = {
    "tuning": Tuning,
    "valid": valid,
    "promising": promising,
    "heuristic": heuristic,
    "revision": REVISION,
    "table": Path(__file__).with_name("table.json"),
}
