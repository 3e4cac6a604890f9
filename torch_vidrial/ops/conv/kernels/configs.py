"""The configs of the implicit GEMMs.

A default follows from the weight's shape and never from the image's, so that a new image size
compiles nothing. The kernel itself decides whether to split K.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers
from torch_vidrial.ops.conv.kernels.planning import round_up
from torch_vidrial.ops.matmul.kernels import configs, fused, planning
from torch_vidrial.tuning.space import choices, is_largest, with_largest

# Raise it when a change to the kernels or to Tuning outdates measured records.
REVISION = 1

_BESIDE_SUMS = 48  # registers
_MOST_SPLIT_TILE = 256, 320  # as the scheduler sees it


@dataclass(frozen=True)
class Spec(fused.Spec):
    dtype: torch.dtype
    im2col: bool  # whether TMA can load the image. Otherwise the multistage loop gathers it.
    aligned_output: bool = False  # whether a group's channels are contiguous multiples of 16 bytes
    halo: int = 0  # how many more taps along W each load of the image serves
    half_lines: bool = False  # whether the channels suit steps of 32, and not of 64
    of_weight: bool = False  # whether it is the weight's gradient


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 3, 4)
    mma_m: int = choices(1, 2)  # groups of 64 rows for each warpgroup
    cols: int = choices(256, 192, 160, 128, 96, 64, 32)
    depth: int = choices(64, 32)  # channels, or pixels for the weight's gradient, a step
    stages: int = choices(4, 3, 5, 6, 8)
    lead: int = choices(0, 1, 2, 3)  # steps by which the first of two warpgroups is ahead
    multistage: bool = choices(False, True)

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.mma_m


def _as_matmul(tuning: Tuning) -> configs.Tuning:
    own = tuning.warpgroups, tuning.cols, tuning.depth, tuning.stages
    return configs.Tuning(*own, staged_cols=0, multistage=tuning.multistage)


def shared_bytes(spec: Spec, tuning: Tuning) -> int:
    if tuning.multistage:
        return configs.shared_bytes(_as_matmul(tuning))
    lines = round_up(tuning.rows + spec.halo, 8) + (spec.halo + 1) * tuning.cols
    return tuning.stages * 2 * lines * tuning.depth + 1024


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if tuning.multistage:  # each of four or eight warps sums 64 x 64
        fits_its_loop = (
            tuning.cols in (64, 128, 256)
            and tuning.warpgroups * tuning.cols in (256, 512)
            and (tuning.mma_m, tuning.depth, tuning.lead) == (1, 32, 0)
        )
    else:
        sums = tuning.mma_m * tuning.cols
        fits_its_loop = (
            spec.im2col
            and gpu.generation.has_wgmma
            and sums // 2 + _BESIDE_SUMS <= registers.of_consumers(tuning.warpgroups, gpu)
            and sums <= _MOST_SPLIT_TILE[1]
            and not (spec.half_lines and tuning.depth == 64)
            and not (spec.of_weight and (tuning.mma_m > 1 or tuning.lead))
            and (tuning.lead == 0 or (tuning.warpgroups == 2 and tuning.lead + 2 <= tuning.stages))
        )
    return fits_its_loop and shared_bytes(spec, tuning) <= gpu.shared_bytes


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if tuning.multistage:
        return not (spec.im2col and gpu.generation.has_wgmma) and tuning.stages <= 4
    most_stages = is_largest(tuning, "stages", lambda other: valid(spec, other, gpu))
    return most_stages and tuning.warpgroups < 4


def heuristic(spec: Spec, gpu: Target) -> list[Tuning]:
    if not (spec.im2col and gpu.generation.has_wgmma):
        return [Tuning(4, 1, 64, 32, 4, multistage=True), Tuning(2, 1, 128, 32, 4, multistage=True)]
    if spec.of_weight:
        tiles = [*((3, 1, cols) for cols in (64, 96, 128, 160, 192)), (2, 1, 256)]
    else:
        tiles = [(2, 2, cols) for cols in (32, 64, 96, 128, 160)]
        tiles[3] = tiles[3] if spec.halo else (3, 1, 128)
    depth = 32 if spec.half_lines else 64
    tunings = [
        with_largest(Tuning(*tile, depth), "stages", lambda other: valid(spec, other, gpu))
        for tile in tiles
    ]
    return [replace(x, lead=min(x.stages - 3, 3)) if spec.halo else x for x in tunings]


def count_tiles(tuning: Tuning, sizes: Mapping[str, int]) -> int:
    return sizes["groups"] * -(-sizes["rows"] // tuning.rows) * -(-sizes["cols"] // tuning.cols)


def cost(spec: Spec, tuning: Tuning, sizes: Mapping[str, int], gpu: Target) -> float:
    """For a large image. A narrow tile loads more for each product."""
    of_a_row = tuning.cols + 48
    if not spec.of_weight:
        return -(-sizes["cols"] // tuning.cols) * of_a_row
    tiles = count_tiles(tuning, sizes)
    parts = torch.sym_max(gpu.multiprocessors // tiles, 1)
    rounds = -(-tiles * parts // gpu.multiprocessors)
    return rounds / parts * tuning.rows * of_a_row


def new_scratch(like: Tensor, sizes: Mapping[str, int]) -> tuple[Tensor | None, Tensor | None]:
    """For split tiles, if they are few and long."""
    tiles = sizes["groups"] * -(-sizes["rows"] // 192) * -(-sizes["cols"] // 256)
    if tiles > 66 or sizes["depth"] < 1024:
        return planning.NO_SCRATCH
    rows = torch.sym_min(round_up(sizes["rows"], 64), _MOST_SPLIT_TILE[0])
    return planning.new_scratch(like, 1, rows, _MOST_SPLIT_TILE[1])


def grid_of(sizes: Mapping[str, int], may_split: bool) -> Any:
    """With no more blocks than tiles, none is split."""

    def grid(tuning: Tuning, gpu: Target) -> int:
        resident = configs.resident_blocks(_as_matmul(tuning), gpu)
        blocks = torch.sym_min(count_tiles(tuning, sizes), resident)
        return torch.sym_max(blocks, gpu.multiprocessors) if may_split else blocks

    return grid


# For `tv.kernel`.
OPTIONS: dict[str, Any] = {
    "tuning": Tuning,
    "valid": valid,
    "promising": promising,
    "heuristic": heuristic,
    "cost": cost,
    "revision": REVISION,
}
