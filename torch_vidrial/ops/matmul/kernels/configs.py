"""The configs of the plain, the dual and the grouped GEMM."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers
from torch_vidrial.tuning.space import choices, is_largest

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

_STAGES = (4, 3, 5, 6, 8)
_BESIDE_SUMS = 64  # registers
_WARP_TILE = 64 * 64  # in the multistage main loop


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
    depth: int = choices(64, 128, 32)  # of K, a step
    stages: int = choices(*_STAGES)
    staged_cols: int = choices(128, 64, 32, 0)  # of the output; 0 stores from registers
    multistage: bool = choices(False, True)  # the main loop for mma.sync, with no producer warp

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups


def stage_bytes(tuning: Tuning) -> int:
    return 2 * (tuning.rows + tuning.cols) * tuning.depth


def shared_bytes(tuning: Tuning) -> int:
    """Pruning needs this before there is a binary to ask."""
    barriers = 0 if tuning.multistage else 1024
    return tuning.stages * stage_bytes(tuning) + 2 * tuning.rows * tuning.staged_cols + barriers


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    staged = tuning.staged_cols
    if staged and not (
        gpu.generation.has_tma and spec.aligned_output and tuning.cols % staged == 0
    ):
        return False
    if tuning.multistage:
        fits_its_loop = (
            not gpu.generation.has_wgmma
            and tuning.rows * tuning.cols in (4 * _WARP_TILE, 8 * _WARP_TILE)
            and tuning.depth <= 64
        )
    else:
        fits_its_loop = (
            tuning.cols // 2 + _BESIDE_SUMS <= registers.of_consumers(tuning.warpgroups, gpu)
            and tuning.depth >= 64
        )
    return fits_its_loop and shared_bytes(tuning) <= gpu.shared_bytes


def resident_blocks(tuning: Tuning, gpu: Target) -> int:
    """Two of four warps share an SM where they fit. Each block takes a kilobyte more."""
    four_warps = tuning.multistage and tuning.rows * tuning.cols == 4 * _WARP_TILE
    shares = four_warps and 2 * shared_bytes(tuning) + 1024 <= gpu.shared_bytes
    return gpu.multiprocessors * (1 + shares)


def has_most_stages(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return is_largest(tuning, "stages", lambda other: valid(spec, other, gpu))


def usual_staging(tuning: Tuning) -> int:
    return math.gcd(tuning.cols, 128 if tuning.rows <= 128 else 64)


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if not gpu.generation.has_wgmma:
        return tuning.multistage and tuning.stages <= 4
    large = tuning.warpgroups == 2 and tuning.cols >= 128
    pointless = [
        not has_most_stages(spec, tuning, gpu),
        tuning.staged_cols != spec.aligned_output * usual_staging(tuning),
        tuning.depth > 64 and large,
        tuning.cols == 192 and not large,
        tuning.cols == 32 and tuning.warpgroups > 1,
    ]
    return not any(pointless)


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    if not gpu.generation.has_wgmma:
        return Tuning(2, 256, 32, 4, 0, multistage=True)
    cols, most = (64, 8) if spec.split else (128, 6)
    staged_cols = 128 * (spec.aligned_output and not spec.split)
    tunings = (
        Tuning(2, cols, 64, n, staged_cols) for n in sorted(_STAGES, reverse=True) if n <= most
    )
    return next(tuning for tuning in tunings if valid(spec, tuning, gpu))


# For `tv.kernel`.
OPTIONS: dict[str, Any] = {
    "tuning": Tuning,
    "valid": valid,
    "promising": promising,
    "heuristic": heuristic,
    "revision": REVISION,
    "table": Path(__file__).with_name("table.json"),
}
