"""The configs of the FP8 GEMMs. There is no shipped table: an estimate chooses among a few."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers
from torch_vidrial.ops.matmul.fp8.scales import BLOCK
from torch_vidrial.ops.matmul.kernels import fused
from torch_vidrial.tuning.space import choices, with_largest

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

SKINNY_COLS = 16
_BESIDE_SUMS = 32  # registers


@dataclass(frozen=True)
class Spec(fused.Spec):
    dtype: torch.dtype  # of the result
    a_block_lines: int  # that share a scale, or 0 if each line has one for all of K
    b_block_lines: int
    one_b_scale: bool  # whether all the columns of a matrix share it
    aligned_output: bool  # whether its rows are multiples of 16 bytes
    live_k: bool = False  # whether K may end before the operands do
    skinny: bool = False  # whether a narrow operand is the kernel's b, whichever it is
    short_rows: int = 0  # those of a, rounded up, if they do not fill the tallest tile
    weights: int = 1  # side by side in a tile: two in the dual product
    keeps_products: bool = False
    grouped: bool = False
    along_k: bool = False  # whether the groups divide K, and not the rows
    biased: bool = False
    float_bias: bool = False


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 1, 3)  # each takes 64 rows
    cols: int = choices(256, 192, 128, 96, 64, 32, 16)
    depth: int = choices(128, 256, 512)  # of K, a step
    stages: int = choices(4, 2, 3, 5, 6, 8)
    staged_cols: int = choices(64, 32, 0)  # of the output; 0 stores from registers
    blocks_per_cluster: int = choices(1, 2, 3, 8)  # each takes a part of K
    stream_k: bool = choices(False, True)

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups


# By the rows, columns and depth of a tile: the microseconds that an H200 takes for 128 of K.
# Of two that cost about the same, a call gets the earlier.
_TILES = {
    (192, 128, 128): 0.6,
    (192, 64, 128): 0.31,
    (128, 256, 128): 0.69,
    (128, 192, 128): 0.53,
    (128, 128, 128): 0.37,
    (128, 96, 128): 0.3,
    (128, 64, 256): 0.215,
    (64, 128, 256): 0.26,
    (64, 64, 256): 0.14,
    (64, 96, 256): 0.19,
    (64, 32, 512): 0.105,
    (64, SKINNY_COLS, 512): 0.1,
}
_MMA_SYNC_TILES = {(128, 64, 128): 0.87, (64, 64, 128): 0.53}  # with it running as sm_89
_CLUSTER_PARTS = {
    (192, 64): (2,),
    (128, 128): (2, 3),
    (128, 64): (2,),
    (64, 64): (2,),
    (64, 32): (2, 8),
}


def _tiles(gpu: Target) -> dict[tuple[int, int, int], float]:
    return _TILES if gpu.generation.has_wgmma else _MMA_SYNC_TILES


def stage_bytes(spec: Spec, tuning: Tuning) -> int:
    blocks, weight_cols = tuning.depth // BLOCK, tuning.cols // spec.weights
    run = weight_cols if spec.one_b_scale else math.gcd(weight_cols, spec.b_block_lines or 1)
    of_a = tuning.rows * (blocks if spec.a_block_lines else 1)
    of_b = tuning.cols // run * (blocks if spec.b_block_lines else 1)
    return (tuning.rows + tuning.cols) * tuning.depth + -(-(of_a + of_b) // 256) * 1024


def shared_bytes(spec: Spec, tuning: Tuning) -> int:
    """Pruning needs this before there is a binary to ask."""
    return tuning.stages * stage_bytes(spec, tuning) + 2 * tuning.rows * tuning.staged_cols + 1024


def _registers(spec: Spec, tuning: Tuning) -> int:
    """The sums, a part's products, K's mask, and two steps' scales if each column has its own."""
    blocks, part_cols = tuning.depth // BLOCK, tuning.cols // (1 + (tuning.cols > 192))
    scales = blocks * tuning.cols // 2 * (spec.b_block_lines == 1)
    return tuning.cols // 2 + blocks * part_cols // 2 + scales + _BESIDE_SUMS + 8 * spec.live_k


def _can_stage(spec: Spec, gpu: Target) -> bool:
    return gpu.generation.has_tma and spec.aligned_output and spec.dtype != torch.float32


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    cols, parts, staged = tuning.cols // spec.weights, tuning.blocks_per_cluster, tuning.staged_cols
    # A cluster's float32 sums, in groups of 32 columns, overwrite the stages.
    sums = 4 * tuning.rows * 32 * parts * -(-cols // (32 * parts))
    is_plain = not (spec.skinny or spec.weights > 1 or spec.grouped)
    conditions = [
        (tuning.rows, cols) == (64, SKINNY_COLS) if spec.skinny else cols % 32 == 0,
        spec.skinny or not tuning.stream_k,
        is_plain or tuning.warpgroups < 3,
        not staged or (_can_stage(spec, gpu) and cols % staged == 0),
        parts == 1 or (is_plain and sums <= tuning.stages * stage_bytes(spec, tuning)),
        _registers(spec, tuning) <= registers.of_consumers(tuning.warpgroups, gpu),
        shared_bytes(spec, tuning) <= gpu.shared_bytes,
    ]
    return all(conditions)


def heuristic(spec: Spec, gpu: Target) -> list[Tuning]:
    """For `cost` to choose from, and for a sweep to try."""
    tunings = []
    for rows, cols, depth in _tiles(gpu):
        staged_cols = math.gcd(cols // spec.weights, 64) * _can_stage(spec, gpu)
        tunings.append(Tuning(rows // 64, cols, depth, staged_cols=staged_cols))
    tunings += [
        replace(tuning, staged_cols=0, blocks_per_cluster=parts)
        for tuning in tunings
        for parts in _CLUSTER_PARTS.get((tuning.rows, tuning.cols), ())
    ]
    tunings.append(Tuning(1, SKINNY_COLS, 256, staged_cols=0, stream_k=True))
    largest = gpu.multiprocessors if gpu.generation.has_clusters else 1
    fitting = (tuning for tuning in tunings if tuning.blocks_per_cluster <= largest)
    found = (with_largest(x, "stages", lambda other: valid(spec, other, gpu)) for x in fitting)
    return list(filter(None, found))


def cost(spec: Spec, tuning: Tuning, sizes: Mapping[str, int], gpu: Target) -> float:
    """Rough microseconds at exact sizes, from how well the tiles fill them and the GPU."""
    (m, n, k, batch), rows, cols = sizes.values(), tuning.rows, tuning.cols
    parts, blocks = tuning.blocks_per_cluster, gpu.multiprocessors
    steps, per_step = -(-k // tuning.depth), tuning.depth // BLOCK
    from_memory, from_l2 = 3e-5, 1e-5  # a line of 128 bytes
    if tuning.stream_k:
        return 4 + batch * m * steps * per_step * from_memory
    if parts > 2:  # a cluster lies within a GPC of some 16 SMs, and not every GPC is whole
        blocks = max(16 // parts * blocks // 18, 1) * parts

    # A step waits for the tensor cores, or for the L2 cache or the memory, which a wave shares.
    down, across = -(-m // rows), -(-n // cols)
    weight_lines = rows / across if spec.skinny else cols / down
    lines = min(spec.short_rows or rows, rows) + cols
    shared = torch.sym_max(from_l2 * lines, from_memory * weight_lines)
    ending = 5e-3 * cols + (parts > 1) * (1.3 + 1.2e-4 * rows * cols)

    def wave(active: int) -> Any:
        step = torch.sym_max(_tiles(gpu)[rows, cols, tuning.depth], active * shared)
        return -(-steps // parts) * per_step * step + ending

    tasks = batch * down * across * parts
    full, rest = tasks // blocks, tasks % blocks
    time: float = 3 + full * wave(blocks) + torch.sym_min(rest, 1) * wave(rest)
    return time * (1.2 if m <= rows - 64 else 1)  # with an idle warpgroup


# For `tv.kernel`.
OPTIONS: dict[str, Any] = {
    "tuning": Tuning,
    "valid": valid,
    "swept": heuristic,
    "heuristic": heuristic,
    "cost": cost,
    "revision": REVISION,
}
