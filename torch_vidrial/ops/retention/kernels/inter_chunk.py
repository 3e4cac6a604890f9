"""Products of tokens with the states, csrc/vidrial/retention/inter_chunk.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention.kernels import cases, configs, pairs
from torch_vidrial.ops.retention.kernels.chunks import TILE, Side
from torch_vidrial.ops.retention.kernels.gates import Gates
from torch_vidrial.tuning.space import choices


@dataclass(frozen=True)
class Spec(configs.Sizes):
    contract: bool


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(4, 3, 2, 1)
    stages: int = choices(8, 4, 2)  # of one pair of the state
    resident_stages: int = choices(2, 1)  # of each warpgroup's tokens
    ping_pong: bool = choices(True, False)


def _valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    size, value_size = spec.head_size, spec.value_size
    own = TILE * (size + (value_size + 32) * spec.contract)
    state = configs.PAIR_FEATURES * (value_size + (16 if spec.contract else 8))
    shared = 2 * (own * tuning.resident_stages * tuning.warpgroups + state * tuning.stages) + 2048
    registers = size // 2 + value_size // 4 + 96 if spec.contract else value_size // 2 + 56
    return configs.fits(shared, registers, tuning, gpu) and (
        gpu.generation.has_wgmma or not tuning.ping_pong
    )


def _heuristic(spec: Spec, gpu: Target) -> Tuning:
    tunings = (
        Tuning(
            warpgroups,
            stages,
            resident_stages,
            ping_pong=spec.contract and gpu.generation.has_wgmma,
        )
        for warpgroups in (4, 3, 2, 1)
        for resident_stages, stages in ((2, 8), (2, 4), (1, 8), (1, 4), (1, 2))
    )
    return next(tuning for tuning in tunings if _valid(spec, tuning, gpu))


def _formula(
    x: Tensor,
    operands: Tensor | None,
    chunk_states: Tensor,
    within: Tensor,
    bases: Tensor,
    side: Side,
) -> tuple[Tensor, Tensor]:
    (batch, heads, _, size), results = x.shape, []
    high, low = (index.flatten() for index in pairs.coordinates(size, x.device))
    for chunk in side.active:
        rows, state = side.rows(chunk), chunk_states[:, chunk].unflatten(0, (batch, -1))
        state = state.repeat_interleave(heads // state.shape[1], 1).mT.flatten(2, 3)
        own = x[:, :, rows].to(chunk_states.dtype)
        if operands is None:
            results.append(pairs.features(own).flatten(3) @ state)
        else:
            d_features = operands[:, :, side.in_span(rows), :-7] @ state.mT
            d_x = torch.zeros_like(own, dtype=within.dtype)
            for first, second in (high, low), (low, high):
                d_x.index_add_(3, first, (d_features * own[..., second]).to(d_x.dtype))
            results.append(torch.cat([d_x, (d_x * own).sum(3, keepdim=True) / 2], 3))
    found = torch.cat(results, 2)
    if operands is None:
        found = found * Gates(within, bases).to_states(side, heads).exp2()[..., None]
    return found[..., :-1], found[..., -1]


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    x, operands = (
        problem.tokens(problem.own_heads),
        problem.operands() if problem.backward else None,
    )
    return x, operands, problem.states(problem.side.chunks), *problem.gates(), problem.side


@configs.define(
    "_retention_far", "inter_chunk", "InterChunk", tuning=Tuning, valid=_valid,
    promising=configs.promising, heuristic=_heuristic,
    renamed=configs.RENAMED,
    reference=_formula, example=cases.example_of(_inputs),
    cases=[case | {"backward": backward} for case in configs.CASES for backward in (False, True)],
)  # fmt: skip
def inter_chunk_part(
    x: Tensor, operands: Tensor | None, chunk_states: Tensor, within: Tensor, bases: Tensor,
    side: Side,
) -> Call[tuple[Tensor, Tensor]]:  # fmt: skip
    """Numerators and denominators. With `operands`, it is the gradient of x and the flows."""
    (batch, heads, _, head_size) = x.shape
    spec = Spec(x.dtype, head_size, chunk_states.shape[3] - 1, operands is not None)
    shape = batch, heads, len(side.span)
    vectors = chunk_states.new_empty((*shape, head_size if spec.contract else spec.value_size))
    numbers = within.new_empty(shape)
    arguments = x, operands, chunk_states, vectors, numbers, within, bases, *side
    return Call((vectors, numbers), spec, arguments, *configs.jobs_of(side, batch * heads))
