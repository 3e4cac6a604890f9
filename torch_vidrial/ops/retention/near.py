"""The weights that no state holds, csrc/vidrial/retention/forward.cuh and backward.cuh."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.ops.retention import cases, configs, states
from torch_vidrial.ops.retention.chunks import TILE, Side
from torch_vidrial.ops.retention.gates import Gates
from torch_vidrial.ops.retention.operands import DELTAS, SHIFTS
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.space import choices

_FORMULA_ROWS = 1024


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
    own_stages: int = choices(2, 1)


def _valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    both, own, registers = (
        spec.head_size + spec.value_size,
        spec.head_size,
        spec.value_size // 2 + 80,
    )
    if isinstance(spec, BackwardSpec):
        own, registers = both, (both // 2 + 104 if spec.keys else spec.head_size // 2 + 112)
    owned = own * tuning.own_stages * tuning.warpgroups
    shared = 2 * TILE * (owned + both * tuning.stages) + 1024 * (tuning.stages + 2)
    return configs.fits(shared, registers, tuning, gpu)


def _heuristic(spec: Spec, gpu: Target) -> Tuning:
    rings = (4, 2), (3, 2), (4, 1), (3, 1), *[(2, 1)] * (not gpu.hopper)
    tunings = [*(Tuning(n, *ring) for n in (4, 3, 2, 1) for ring in rings), Tuning(1, 1, 1)]
    return next(tuning for tuning in tunings if _valid(spec, tuning, gpu))


def _blocks(q: Tensor, k: Tensor, gates: Gates, side: Side) -> Iterator[tuple[Any, ...]]:
    """For the formulas: some rows, their keys, their scores, and log2 of their decays' roots."""
    sums, queries = gates.before(q.shape[1])[..., 1:], side._replace(keys=False)
    for chunk in range(side.chunks):
        own = queries.rows(chunk)
        for row in range(own.start, own.stop, _FORMULA_ROWS):
            rows = slice(row, min(row + _FORMULA_ROWS, own.stop))
            cols = slice(side.boundary(chunk), rows.stop)
            exponents = (sums[..., rows, None] - sums[..., None, cols]).to(gates.within.dtype)
            seen = torch.ones(exponents.shape[2:], dtype=torch.bool, device=q.device)
            exponents = exponents.where(seen.tril(row - cols.start), -math.inf)
            yield rows, cols, q[:, :, rows] @ k[:, :, cols].mT, exponents


def _ungrouped(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in tensors]


def _at_full_length(far: Tensor, side: Side) -> Tensor:
    return F.pad(far, (0, 0, side.span.start, side.length - side.span.stop))


def _forward_formula(
    q: Tensor, k: Tensor, v: Tensor, numerators: Tensor | None, denominators: Tensor | None,
    within: Tensor, bases: Tensor, deg: int, for_backward: bool, *rest: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    side, (k, v, own_sums) = Side(*rest), _ungrouped(q, k, states.with_ones(v), within)
    far = within.new_zeros(v.shape)
    if numerators is not None and denominators is not None:
        far = _at_full_length(torch.cat([numerators, denominators[..., None]], 3), side)
        far = far.where(far[..., -1:] > 0, 0)
    out, shifts = torch.empty_like(far[..., 1:]), torch.empty_like(far[..., 0])
    for rows, cols, scores, exponents in _blocks(q, k, Gates(within, bases), side):
        roots, past = scores * exponents.exp2(), far[:, :, rows]
        largest = roots.abs().amax(3, keepdim=True).maximum(past[..., -1:].sqrt()).clamp_min(1e-15)
        weights = ((roots / largest) ** deg).to(v.dtype).to(past.dtype)
        sums = weights @ v[:, :, cols].to(past.dtype) + past / largest**2
        total = sums[..., -1:]
        out[:, :, rows] = (sums[..., :-1] / total).where(total > 0, 0)
        root = (largest.log2() + total.log2() / deg).where(total > 0, math.inf)
        shifts[..., rows] = own_sums[..., rows] - root[..., 0]
    return out, (out - out.to(q.dtype))[:, :, : side.length * for_backward], shifts


def _backward_formula(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Tensor, far_heads: Tensor | None,
    far_values: Tensor | None, within: Tensor, bases: Tensor, deg: int, *rest: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    side, key_heads = Side(*rest), k.shape[1]
    k, v, own_sums = _ungrouped(q, k, v, within)
    d_heads, d_values, flows = (within.new_zeros(x.shape) for x in (q, v, q[..., 0]))
    roots_of_rows, deltas = statistics[:, :, SHIFTS] - own_sums, statistics[:, :, DELTAS]
    for rows, cols, scores, exponents in _blocks(q, k, Gates(within, bases), side):
        decays = (exponents + roots_of_rows[..., rows, None]).exp2()
        roots, gradients = scores * decays, d_out[:, :, rows]
        d_weights = gradients.to(decays.dtype) @ v[:, :, cols].mT.to(decays.dtype)
        slopes = roots ** (deg - 1) * (d_weights - deltas[..., rows, None])
        d_scores = (deg * slopes * decays).to(q.dtype)
        if side.keys:
            d_heads[:, :, cols] += d_scores.mT @ q[:, :, rows]
            d_values[:, :, cols] += (roots**deg).to(q.dtype).mT @ gradients
            flows[..., cols] += (slopes * roots).sum(2)
        else:
            d_heads[:, :, rows], flows[..., rows] = (
                d_scores @ k[:, :, cols],
                (slopes * roots).sum(3),
            )
    if side.keys:
        grouped = (x.unflatten(1, (key_heads, -1)) for x in (d_heads, d_values, flows))
        d_heads, d_values, flows = (x.sum(2) for x in grouped)
    for sums, far in (d_heads, far_heads), (d_values, far_values):
        sums += 0 if far is None else _at_full_length(far, side)
    return d_heads, d_values if side.keys else d_values[:, :, :0], flows


def _qkv(problem: cases.Problem) -> tuple[Tensor, ...]:
    heads = problem.key_heads
    return problem.tokens(problem.heads), problem.tokens(heads), problem.tokens(heads, values=True)


def _forward_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    far = problem.spanned(problem.sizes.value_size), problem.spanned(dtype=torch.float32).abs() + 1
    given = far if problem.side.span else (None, None)
    return *_qkv(problem), *given, *problem.gates(), problem.deg, problem.backward, *problem.side


def _backward_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    side, sizes = problem.side, problem.sizes
    d_out, statistics = problem.tokens(problem.heads, values=True), problem.statistics()
    far_heads = problem.spanned(sizes.head_size) / 8 if side.span else None
    far_values = problem.spanned(sizes.value_size) / 8 if side.span and side.keys else None
    far = far_heads, far_values
    return *_qkv(problem), d_out, statistics, *far, *problem.gates(), problem.deg, *side


def _new_tokens(like: Tensor, length: int, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """With its heads before its length, as all tokens here, but stored as the caller wants it."""
    return like.new_empty((like.shape[0], length, like.shape[1], size), dtype=dtype).transpose(1, 2)


@configs.define(
    "_retention_forward", "forward", "Forward", tuning=Tuning, valid=_valid,
    promising=configs.promising, heuristic=_heuristic,
    reference=_forward_formula, example=cases.example_of(_forward_inputs), scaled_by=("v",),
)  # fmt: skip
def forward(
    q: Tensor, k: Tensor, v: Tensor, numerators: Tensor | None, denominators: Tensor | None,
    within: Tensor, bases: Tensor, deg: int, for_backward: bool,
    size: int, count: int, length: int, keys: bool, whole: bool,
) -> Call[tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    """The output, and for the backward, what rounding took from it and the shifts."""
    (batch, heads, _, head_size), side = q.shape, Side(size, count, length, keys, whole)
    remainders = _new_tokens(q, length * for_backward, v.shape[3], torch.bfloat16)
    results = (
        _new_tokens(q, length, v.shape[3]),
        remainders,
        within.new_empty((batch, heads, length)),
    )
    tensors = q, None, k, v, within[:, :, None], numerators, denominators, *results
    spec, arguments = Spec(q.dtype, head_size, v.shape[3], deg), (*tensors, within, bases, *side)
    return Call(results, spec, arguments, *configs.jobs_of(side, batch * heads))


@configs.define(
    "_retention_backward", "backward", "Backward", tuning=Tuning, valid=_valid,
    promising=configs.promising,
    heuristic=_heuristic, reference=_backward_formula, example=cases.example_of(_backward_inputs),
    cases=[case | {"keys": keys} for case in configs.CASES for keys in (False, True)],
    scaled_by=("v",),
)  # fmt: skip
def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, statistics: Tensor, far_heads: Tensor | None,
    far_values: Tensor | None, within: Tensor, bases: Tensor, deg: int,
    size: int, count: int, length: int, keys: bool, whole: bool,
) -> Call[tuple[Tensor, Tensor, Tensor]]:  # fmt: skip
    """The gradients of k and v, or that of q and an empty tensor, and the flows."""
    side = Side(size, count, length, keys, whole)
    tiles = (k, v, q, d_out, statistics) if keys else (q, d_out, k, v, within[:, :, None])
    own, (batch, heads, _, head_size) = tiles[0], tiles[0].shape
    d_heads, d_values = (
        _new_tokens(own, length, head_size),
        _new_tokens(own, length * keys, v.shape[3]),
    )
    results = d_heads, d_values, within.new_empty((batch, heads, length))
    arguments = *tiles, statistics, far_heads, far_values, *results, within, bases, *side
    spec = BackwardSpec(q.dtype, head_size, v.shape[3], deg, keys)
    return Call(results, spec, arguments, *configs.jobs_of(side, batch * heads))
