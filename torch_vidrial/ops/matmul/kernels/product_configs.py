"""The plain GEMM's configs. It has more tiles than its variations, and two ways to split K."""

import functools
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch

from torch_vidrial.jit import Target
from torch_vidrial.ops.matmul.kernels import configs, float_configs, fused
from torch_vidrial.tuning.space import choices

# The workspace of a split product is planned for tiles of up to these rows and columns.
LARGEST_SPLIT_TILE = 128, 256

# What a sweep tries on Hopper, by the rows and columns of a tile.
_WHOLE_TILES = [
    *((64, cols) for cols in (32, 64, 128, 192)),
    *((128, cols) for cols in (128, 192, 256)),
    *((192, cols) for cols in (64, 96, 128, 192)),
]
_WORKSPACE_TILES = [(64, 32), (64, 128), (128, 128), (128, 256)]
_CLUSTER_PARTS = {
    (64, 32): (2, 8),
    (64, 64): (2, 3),
    (64, 128): (2,),
    (128, 128): (2, 3),
    (192, 192): (2,),
}


@dataclass(frozen=True)
class Spec(fused.Spec, configs.Spec):
    tf32: bool = False  # whether float32 takes one TF32 product, and not three


@dataclass(frozen=True)
class Tuning(configs.Tuning):
    warpgroups: int = choices(2, 1, 3)
    cols: int = choices(256, 192, 128, 96, 64, 32)
    blocks_per_cluster: int = choices(1, 2, 3, 8)
    # Whether K has a part for each block of a cluster, so that with one block it is never split.
    # Otherwise the blocks lie one below the other, and share their loads of b by multicast.
    split_by_cluster: bool = choices(False, True)

    @property
    def cluster_parts(self) -> int:
        return self.blocks_per_cluster if self.split_by_cluster else 1


def uses_workspace(spec: Spec, tuning: Tuning) -> bool:
    return spec.split and not tuning.split_by_cluster


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if spec.dtype == torch.float32:
        return float_configs.valid(spec, tuning, gpu)
    if uses_workspace(spec, tuning):
        fits = tuning.rows <= LARGEST_SPLIT_TILE[0] and tuning.blocks_per_cluster <= 2
    elif tuning.cluster_parts > 1:  # whose float32 sums, in groups of 32, overwrite the stages
        share = -(-tuning.cols // (32 * tuning.cluster_parts)) * 32
        sums = 4 * tuning.rows * share * tuning.cluster_parts
        fits = sums <= tuning.stages * configs.stage_bytes(tuning)
    else:  # multicast measures no faster
        fits = tuning.blocks_per_cluster == 1
    return fits and configs.valid(spec, tuning, gpu)


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if spec.dtype == torch.float32:
        return float_configs.promising(spec, tuning, gpu)
    if not gpu.generation.has_wgmma:
        return not tuning.split_by_cluster and configs.promising(spec, tuning, gpu)
    tile, parts = (tuning.rows, tuning.cols), tuning.cluster_parts
    small = tuning.rows + tuning.cols <= 192
    if uses_workspace(spec, tuning):
        useful = tile in _WORKSPACE_TILES and (tuning.blocks_per_cluster == 1 or not small)
    elif parts > 1:
        useful = parts in _CLUSTER_PARTS.get(tile, ()) and (spec.split or not small)
    else:
        useful = tile in _WHOLE_TILES and tuning.split_by_cluster == spec.split
    # A split product writes little, so its stages can have all the shared memory.
    staged = spec.aligned_output and parts == 1 and not uses_workspace(spec, tuning)
    return (
        useful
        and tuning.staged_cols == staged * configs.usual_staging(tuning)
        and tuning.depth == (128 if small else 64)
        and configs.has_most_stages(spec, tuning, gpu)
    )


def heuristic(spec: Spec, gpu: Target) -> list[Tuning]:
    if spec.dtype == torch.float32:
        return float_configs.heuristic(spec, Tuning(), gpu)
    usual = Tuning(*astuple(configs.heuristic(spec, gpu)))
    if not usual.multistage:
        return [usual]
    # For small outputs. Unless the product is split, two such blocks should share an SM.
    narrow = replace(usual, cols=128)
    if spec.split:
        return [narrow]
    shares = configs.resident_blocks(narrow, gpu) > gpu.multiprocessors
    return [usual, narrow if shares else replace(narrow, stages=3)]


def cost(spec: Spec, tuning: Tuning, sizes: Mapping[str, int], gpu: Target) -> float:
    """A rough time at exact sizes, from how well the tiles fill them and the GPU. The numbers are
    microseconds, fitted to sweeps on an H100 and an H200."""
    if spec.dtype == torch.float32:
        return float_configs.cost(spec, tuning, sizes, gpu)
    (m, n, k, batch), rows, cols = sizes.values(), tuning.rows, tuning.cols
    size, parts, area = tuning.blocks_per_cluster, tuning.cluster_parts, rows * cols
    sharing, blocks = size // parts, gpu.multiprocessors  # so many blocks share their loads of b
    tiles = batch * sharing * -(-m // (sharing * rows)) * -(-n // cols)
    if tuning.multistage:  # in another unit, for these are compared only with one another
        return -(-tiles // blocks) * area * (1.0 if cols == 256 else 1.08)
    if size > 2:  # a cluster lies within a GPC of some 16 SMs, and not every GPC is whole
        blocks = max(16 // size * blocks // 18, 1) * size

    merge = (parts > 1) * (1 + 1.8e-4 * area)
    if uses_workspace(spec, tuning):
        parts = torch.sym_max(torch.sym_min(blocks // tiles, k // 256), 1)
        merge = 3.5 + 1.4e-4 * area + 0.2 * parts
    waves = -(-tiles * parts // blocks)

    # TMA's time goes by lines of up to 128 bytes, and those past an edge take longer.
    lines = rows + cols * (2 if spec.transposed_b and cols % 64 else 1)
    past_an_edge = (-m % (sharing * rows) + -n % cols) / waves
    limits_of_a_step = (  # of 64 along K: the tensor cores, an SM's loads and the L2 cache
        max(1.5e-5 * area + 3.2e-4 * (rows + cols), 10 / tuning.depth),
        1e-3 * (lines + past_an_edge),
        8e-6 * (rows + cols / sharing) * torch.sym_min(tiles * parts, blocks),
    )
    step: float = functools.reduce(torch.sym_max, limits_of_a_step)
    return 3 + waves * (k / parts / 64 * step + merge + 4e-5 * area)


def table_spec(spec: Spec) -> Spec:
    """The operands' orders hardly change which config is best. A large output that cannot be staged
    borrows nothing, for the only rows that could run it are those that split K."""
    if spec.dtype == torch.float32:  # of which the table has no rows
        return spec
    return Spec(torch.bfloat16, False, True, spec.aligned_output or spec.split, spec.split)


# For `tv.kernel`.
OPTIONS: dict[str, Any] = configs.OPTIONS | {
    "tuning": Tuning,
    "valid": valid,
    "promising": promising,
    "heuristic": heuristic,
    "cost": cost,
    "table_spec": table_spec,
}
