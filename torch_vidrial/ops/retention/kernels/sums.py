"""What each chunk adds to a state, csrc/vidrial/retention/sums.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention.kernels import cases, chunks, configs, pairs
from torch_vidrial.ops.retention.kernels.centers import forgotten
from torch_vidrial.ops.retention.kernels.chunks import TILE, Side
from torch_vidrial.tuning.space import choices


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(3, 2, 4, 1)  # each sums two pairs
    stages: int = choices(4, 3, 2)


def _valid(spec: configs.Sizes, tuning: Tuning, gpu: Target) -> bool:
    stage = 2 * TILE * (spec.head_size + spec.value_size + 32)
    return configs.fits(tuning.stages * stage + 1024, spec.value_size + 72, tuning, gpu)


def _heuristic(spec: configs.Sizes, gpu: Target) -> Tuning:
    tunings = (Tuning(warpgroups, stages) for warpgroups in (3, 2, 1) for stages in (4, 3, 2))
    return next(tuning for tuning in tunings if _valid(spec, tuning, gpu))


def _formula(
    x: Tensor, operands: Tensor, starts: Tensor | None, key_heads: int, side: Side
) -> Tensor:
    sums = []
    if side.keys and starts is not None:
        x = x[:, :, : side.span.stop].masked_fill(forgotten(starts, side)[..., None], 0)
    for rows in map(side.rows, side.active):
        features = pairs.features(x[:, :, rows].to(operands.dtype))
        own = features, operands[:, :, side.in_span(rows), :-7]
        grouped = (t.unflatten(1, (key_heads, -1)).flatten(0, 1) for t in own)
        sums.append(torch.einsum("sgtpf,sgtc->spcf", *grouped))
    return torch.stack(sums, 1)


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    tensors = problem.tokens(problem.own_heads), problem.operands(), problem.starts()
    return *tensors, problem.key_heads, problem.side


@configs.define(
    "_retention_sums", "sums", "ChunkSums", tuning=Tuning, valid=_valid,
    promising=configs.promising, heuristic=_heuristic,
    reference=_formula, example=cases.example_of(_inputs),
)  # fmt: skip
def chunk_sums(
    x: Tensor, operands: Tensor, starts: Tensor | None, key_heads: int,
    side: Side,
) -> Call[Tensor]:  # fmt: skip
    """As (batch and key head, active chunk, pair, column, feature)."""
    spec = configs.Sizes(x.dtype, x.shape[3], operands.shape[3] - 8)
    states, count, pair_count = x.shape[0] * key_heads, len(side.active), configs.pairs(x.shape[3])
    sums = operands.new_empty(
        (states, count, pair_count, spec.value_size + 1, configs.PAIR_FEATURES)
    )

    def grid(tuning: Tuning, gpu: Target) -> int:
        slices = chunks.tiles(pair_count, 2 * tuning.warpgroups)
        return min(states * count * slices, gpu.multiprocessors)

    sizes = {"states": states * count, "tiles": side.size // TILE}
    starts = starts.flatten(0, 1) if side.keys and starts is not None else None
    return Call(sums, spec, (x, operands, sums, starts, *side), grid, sizes)
