"""Chooses the configs of the forward and the backward, by the rules of the GPU's generation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.kernels import configs, sm80, sm90, split_d
from torch_vidrial.ops.attention.kernels.variants import ROWS_PER_WARPGROUP, Spec

# Fitted to the shipped configs' times on an H100, at lengths from 100 to 5,000.
_COLUMN_TIME = {1: 1.5, 2: 2.0, 3: 2.6, 4: 3.6}  # by the number of warpgroups that share it
_COLUMNS_TO_START_A_JOB = 256
_SWEPT_FOR_SPLIT_D = 32


def _rules_of(gpu: Target) -> Any:
    return sm90 if gpu.generation.has_wgmma else sm80


def valid(spec: Spec, tuning: Any, gpu: Target) -> bool:
    if spec.split_d or (tuning.depth, tuning.slices) != (0, 1):
        return spec.split_d and split_d.valid(spec, tuning, gpu)
    if isinstance(spec, configs.BackwardSpec) and not spec.suits(tuning):
        return False
    return spec.shared_bytes(tuning) <= gpu.shared_bytes and _rules_of(gpu).valid(spec, tuning, gpu)


def swept(spec: Spec, gpu: Target) -> list[Any] | None:
    """Split-D derives its stages from its other fields."""
    return split_d.preferred(spec, gpu)[:_SWEPT_FOR_SPLIT_D] if spec.split_d else None


def promising(spec: Spec, tuning: Any, gpu: Target) -> bool:
    def could(**change: Any) -> bool:
        return valid(spec, replace(tuning, **change), gpu)

    field = "key_tile" if isinstance(tuning, configs.ForwardTuning) else "tile"
    larger_tiles = sum(could(**{field: tile}) for tile in configs.TILES if tile > tuning.tile)
    return bool(_rules_of(gpu).promising(spec, tuning, could, larger_tiles))


def heuristic(spec: Spec, gpu: Target) -> Any:
    if spec.split_d and (defaults := split_d.defaults(spec, gpu)):
        return defaults
    for tuning in _rules_of(gpu).preferred(spec, gpu):
        if valid(spec, tuning, gpu):
            return tuning
    raise ValueError(f"no config is valid for {spec} on {gpu.model}")


def fusing_pays(spec: configs.BackwardSpec, steps: int, jobs: int, gpu: Target) -> bool:
    """For so many jobs of so many steps. At other sizes a piece of dQ is largely padding."""
    sizes = spec.head_size, spec.value_size
    if spec.split_d or (max(sizes) > 64 and sizes != (128, 128)):
        return False
    return bool(_rules_of(gpu).fusing_pays(spec, steps, jobs // gpu.multiprocessors, gpu))


def persistent_grid(
    spec: Spec, problems: int, rows: int
) -> Callable[[Any, Target], tuple[int, int]]:
    def grid(tuning: Any, gpu: Target) -> tuple[int, int]:
        tiles = -(-rows // (tuning.warpgroups * ROWS_PER_WARPGROUP))
        blocks = gpu.multiprocessors * _rules_of(gpu).blocks_per_sm(spec, tuning, gpu)
        return torch.sym_min(max(blocks // tuning.slices, 1), problems * tiles), tuning.slices

    return grid


def cost(spec: Spec, tuning: Any, sizes: Mapping[str, int], gpu: Target) -> float:
    """A rough time at exact sizes, from how well the tiles fill them and the GPU."""
    (rows, columns, problems), warpgroups, tile = sizes.values(), tuning.warpgroups, tuning.tile
    height = warpgroups * ROWS_PER_WARPGROUP
    tiles = -(-rows // height)
    jobs_a_block = problems * tiles * tuning.slices / gpu.multiprocessors
    column_time = split_d.column_time(spec, tuning) if spec.split_d else _COLUMN_TIME[warpgroups]
    longest = -(-columns // tile) * tile + _COLUMNS_TO_START_A_JOB
    if not spec.causal:
        return column_time * longest * math.ceil(jobs_a_block)
    # Jobs of many lengths fill the blocks evenly, and each overshoots the diagonal.
    diagonal = torch.sym_min(rows, columns)
    hidden, overshoot = diagonal * diagonal / (2 * rows), ((tiles + 1) * height - rows) / 2
    mean = columns - hidden + overshoot + _COLUMNS_TO_START_A_JOB
    return column_time * torch.sym_max(longest, mean * jobs_a_block)


# For `tv.kernel`.
OPTIONS: dict[str, Any] = {
    "valid": valid,
    "promising": promising,
    "swept": swept,
    "heuristic": heuristic,
    "cost": cost,
    "table_spec": configs.table_spec,
    "renamed": configs.RENAMED,
}
