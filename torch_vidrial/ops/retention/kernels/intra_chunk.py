"""The weights that no state holds, csrc/vidrial/retention/forward.cuh and backward.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention.kernels import cases, configs, intra_chunk_formulas
from torch_vidrial.ops.retention.kernels.chunks import TILE, Side
from torch_vidrial.tuning.space import choices


@dataclass(frozen=True)
class Spec(configs.Sizes):
    degree: int


@dataclass(frozen=True)
class BackwardSpec(Spec):
    keys: bool


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(4, 3, 2, 1)
    stages: int = choices(4, 3, 2, 1)  # of the other side's tiles
    resident_stages: int = choices(2, 1)


def _valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    both, own, registers = (
        spec.head_size + spec.value_size,
        spec.head_size,
        spec.value_size // 2 + 80,
    )
    if isinstance(spec, BackwardSpec):
        own, registers = both, (both // 2 + 104 if spec.keys else spec.head_size // 2 + 112)
    owned = own * tuning.resident_stages * tuning.warpgroups
    shared = 2 * TILE * (owned + both * tuning.stages) + 1024 * (tuning.stages + 2)
    return configs.fits(shared, registers, tuning, gpu)


def _heuristic(spec: Spec, gpu: Target) -> Tuning:
    pipelines = (4, 2), (3, 2), (4, 1), (3, 1), *[(2, 1)] * (not gpu.generation.has_wgmma)
    tunings = [
        *(Tuning(n, *pipeline) for n in (4, 3, 2, 1) for pipeline in pipelines),
        Tuning(1, 1, 1),
    ]
    return next(tuning for tuning in tunings if _valid(spec, tuning, gpu))


def _qkv(problem: cases.Problem) -> tuple[Tensor, ...]:
    heads = problem.key_heads
    return problem.tokens(problem.heads), problem.tokens(heads), problem.tokens(heads, values=True)


def forward_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    inter = (
        problem.spanned(problem.sizes.value_size),
        problem.spanned(dtype=torch.float32).abs() + 1,
    )
    given = (*inter, problem.centers()) if problem.side.span else (None,) * 3
    return *_qkv(problem), *given, *problem.gates(), problem.deg, problem.backward, problem.side


def backward_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    side, sizes = problem.side, problem.sizes
    d_out, statistics = problem.tokens(problem.heads, values=True), problem.statistics()
    inter_heads = problem.spanned(sizes.head_size) / 8 if side.span else None
    inter_values = problem.spanned(sizes.value_size) / 8 if side.span and side.keys else None
    inter = inter_heads, inter_values
    return *_qkv(problem), d_out, statistics, *inter, *problem.gates(), problem.deg, side


def _new_tokens(like: Tensor, length: int, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """With its heads before its length, as all tokens here, but stored as the caller wants it."""
    return like.new_empty((like.shape[0], length, like.shape[1], size), dtype=dtype).transpose(1, 2)


@configs.define(
    "_retention_forward", "forward", "Forward", tuning=Tuning, valid=_valid,
    renamed=configs.RENAMED,
    promising=configs.promising, heuristic=_heuristic, scaled_by=("v",),
    reference=intra_chunk_formulas.forward, example=cases.example_of(forward_inputs),
)  # fmt: skip
def forward(
    q: Tensor, k: Tensor, v: Tensor, numerators: Tensor | None, denominators: Tensor | None,
    centers: Tensor | None, within: Tensor, bases: Tensor, deg: int, for_backward: bool, side: Side,
) -> Call[tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    """The output, and for the backward, what rounding took from it and the shifts."""
    batch, heads, length, head_size = q.shape
    remainders = _new_tokens(q, length * for_backward, v.shape[3], torch.bfloat16)
    results = (
        _new_tokens(q, length, v.shape[3]),
        remainders,
        within.new_empty((batch, heads, length)),
    )
    tensors = q, None, k, v, within[:, :, None], numerators, denominators, centers, *results
    spec, arguments = Spec(q.dtype, head_size, v.shape[3], deg), (*tensors, within, bases, *side)
    return Call(results, spec, arguments, *configs.jobs_of(side, batch * heads))


@configs.define(
    "_retention_backward", "backward", "Backward", tuning=Tuning, valid=_valid,
    renamed=configs.RENAMED,
    promising=configs.promising, heuristic=_heuristic,
    reference=intra_chunk_formulas.backward, example=cases.example_of(backward_inputs),
    cases=configs.CASES_OF_BOTH_SIDES, scaled_by=("v",),
)  # fmt: skip
def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Tensor, inter_heads: Tensor | None,
    inter_values: Tensor | None, within: Tensor, bases: Tensor, deg: int,
    side: Side,
) -> Call[tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    """The gradients of k and v, or that of q and an empty tensor, and the flows."""
    length, keys = side.length, side.keys
    tiles = (k, v, q, d_out, statistics) if keys else (q, d_out, k, v, within[:, :, None])
    own, (batch, heads, _, head_size) = tiles[0], tiles[0].shape
    d_heads, d_values = (
        _new_tokens(own, length, head_size),
        _new_tokens(own, length * keys, v.shape[3]),
    )
    results = d_heads, d_values, within.new_empty((batch, heads, length))
    arguments = *tiles, statistics, inter_heads, inter_values, *results, within, bases, *side
    spec = BackwardSpec(q.dtype, head_size, v.shape[3], deg, keys)
    return Call(results, spec, arguments, *configs.jobs_of(side, batch * heads))
