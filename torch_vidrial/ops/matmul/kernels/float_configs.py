"""The plain GEMM's rules for float32, whose steps are 32 deep."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from torch_vidrial.jit import Target
from torch_vidrial.tuning.space import is_largest

if TYPE_CHECKING:
    from torch_vidrial.ops.matmul.kernels.product_configs import Spec, Tuning

_DEPTH = 32
# The warpgroups and columns of a tile, by whether there is WGMMA and whether TF32 is allowed. Three
# products need a second accumulator.
_TILES = {
    (True, True): [(2, 256), (2, 128), (1, 64)],
    (True, False): [(2, 128), (1, 64)],
    (False, True): [(2, 128), (1, 64)],
    (False, False): [(2, 64), (1, 64)],
}


def shared_bytes(spec: Spec, tuning: Tuning, gpu: Target) -> int:
    """For WGMMA, a stage also holds the small parts of b."""
    copies = 2 if gpu.generation.has_wgmma and not spec.tf32 else 1
    return tuning.stages * 4 * (tuning.rows + copies * tuning.cols) * _DEPTH + 1024


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return (
        (tuning.warpgroups, tuning.cols) in _TILES[gpu.generation.has_wgmma, spec.tf32]
        and (tuning.depth, tuning.staged_cols, tuning.blocks_per_cluster) == (_DEPTH, 0, 1)
        and not tuning.multistage
        and shared_bytes(spec, tuning, gpu) <= gpu.shared_bytes
    )


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    deepest = is_largest(tuning, "stages", lambda other: valid(spec, other, gpu))
    return deepest and (spec.split or not tuning.split_by_cluster)


def heuristic(spec: Spec, like: Tuning, gpu: Target) -> list[Tuning]:
    tunings = (
        replace(like, warpgroups=warpgroups, cols=cols, depth=_DEPTH, stages=stages, staged_cols=0)
        for warpgroups, cols in _TILES[gpu.generation.has_wgmma, spec.tf32]
        for stages in (3, 4, 5, 6, 8)
    )
    return [x for x in tunings if valid(spec, x, gpu) and promising(spec, x, gpu)]


def cost(spec: Spec, tuning: Tuning, sizes: Mapping[str, int], gpu: Target) -> float:
    """Microseconds, fitted to an H200."""
    (m, n, k, batch), area = sizes.values(), tuning.rows * tuning.cols
    tiles, blocks = batch * -(-m // tuning.rows) * -(-n // tuning.cols), gpu.multiprocessors
    parts, merge = 1, 0.0
    if spec.split:
        parts = torch.sym_max(torch.sym_min(blocks // tiles, k // 128), 1)
        merge = 3.5 + 1.4e-4 * area
    step = 0.32 + 2e-5 * area if spec.tf32 else 0.5 + 4.2e-5 * area
    return 3 + -(-tiles * parts // blocks) * ((k / parts / _DEPTH + 2) * step + merge)
