"""The forward and the backward, and the reaches that keep packed sequences apart in both."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.causal_conv1d import reference
from torch_vidrial.ops.causal_conv1d.kernels import cases
from torch_vidrial.ops.causal_conv1d.params import Params, is_channels_last, new_like
from torch_vidrial.ops.conv.kernels import depthwise_sums
from torch_vidrial.tuning.space import choices

_WARPS = 4  # of a block
# By whether channels are last, and whether it is the backward.
_WARPS_AN_SM_AND_MOST_STEPS = {
    (True, False): (16, 16),
    (True, True): (8, 128),
    (False, False): (48, 8),
    (False, True): (32, 32),
}


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    weight_dtype: torch.dtype
    width: int
    silu: bool
    channels_last: bool
    aligned: bool  # with channels last: whether every token is whole vectors of 16 bytes
    packed: bool


@dataclass(frozen=True)
class Tuning:
    channels: int = choices(4, 1, 2)  # of a thread
    prefetch_steps: int = choices(2, 1)  # how far ahead the L2 cache is filled
    blocks_per_sm: int = choices(1, 8, 12)


@dataclass(frozen=True)
class BackwardTuning(Tuning):
    double_buffer: bool = choices(False, True)  # whether registers hold the next step too


@dataclass(frozen=True)
class NoSpec:
    pass


def _valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if not spec.channels_last:
        return tuning.channels == 1
    return tuning.channels * spec.dtype.itemsize >= 4 and tuning.blocks_per_sm == 1


def _channels(spec: Spec) -> int:
    words = 2 if spec.width <= 4 and spec.aligned else 1
    return 4 * words // spec.dtype.itemsize


def _needs_few_registers(spec: Spec, gpu: Target) -> bool:
    """With tokens contiguous, whether many blocks fit an SM with no spills."""
    return spec.width <= 4 and spec.dtype.itemsize == 2 and gpu.generation.has_tma


def _heuristic(spec: Spec, gpu: Target) -> Tuning:
    if spec.channels_last:
        return Tuning(_channels(spec), prefetch_steps=1 if spec.packed else 2)
    return Tuning(1, blocks_per_sm=12 if _needs_few_registers(spec, gpu) else 1)


def _backward_heuristic(spec: Spec, gpu: Target) -> BackwardTuning:
    if spec.channels_last:
        return BackwardTuning(_channels(spec), double_buffer=spec.width <= 4)
    return BackwardTuning(1, blocks_per_sm=8 if _needs_few_registers(spec, gpu) else 1)


def _is_aligned(x: Tensor) -> bool:
    steps = (x.stride(dim) for dim in (0, 2) if x.shape[dim] > 1)
    counts = x.shape[1], *steps, x.data_ptr() // x.element_size()
    return x.stride(1) == 1 and all(count * x.element_size() % 16 == 0 for count in counts)


def _call(
    result: Any, p: Params, arguments: tuple[Any, ...], chunk: int, *inputs: Tensor
) -> Call[Any]:
    (batch, channels, length), channels_last = p.x.shape, is_channels_last(p.x)
    filtered = p.x.dtype, p.weight.dtype, p.weight.shape[1], p.activation is not None
    aligned = channels_last and all(map(_is_aligned, (p.x, *inputs)))
    spec = Spec(*filtered, channels_last, aligned, p.cu_seqlens is not None)

    def grid(tuning: Tuning, gpu: Target) -> int:
        groups = -(-channels // (32 * tuning.channels)) if channels_last else channels
        return -(-batch * groups * -(-length // chunk) // _WARPS)

    sizes = {"channels": channels, "tokens": batch * length}
    return Call(result, spec, (p.x, p.weight, p.bias, *arguments, chunk), grid, sizes)


def _chunk(p: Params, backward: bool) -> int:
    """The tokens of one warp: whole steps, as tiles.cuh has them.

    A long chunk pays for its weights and its halo. The chunks should fill the GPU in whole rounds.
    """
    (batch, channels, length), channels_last = p.x.shape, is_channels_last(p.x)
    step = 8 * -(-torch.sym_max(p.weight.shape[1] - 1, 1) // 8) * (1 if channels_last else 32)
    warps, most_steps = _WARPS_AN_SM_AND_MOST_STEPS[channels_last, backward]
    rows = batch * (-(-channels // 128) if channels_last else channels)
    steps, resident = -(-length // step), warps * live_sizes.multiprocessors(p.x)
    rounds = -(-rows * -(-steps // most_steps) // resident)
    return step * torch.sym_max(-(-steps // (rounds * resident // rows)), 4 if backward else 2)


def _define(name: str, inputs: Callable[[Params], Any], **options: Any) -> Any:
    example = functools.wraps(cases.params)(lambda *a, **case: inputs(cases.params(*a, **case)))
    return kernel(
        f"_causal_conv1d_{name}", f"causal_conv1d/{name}.cuh", f"causal_conv1d::{name.title()}",
        valid=_valid, example=example, **options,
    )  # fmt: skip


@_define(
    "forward",
    cases.with_reaches,
    tuning=Tuning,
    heuristic=_heuristic,
    reference=lambda p, _: reference.causal_conv1d(p),
)
def forward(p: Params, reaches: Tensor | None) -> Call[Tensor]:
    out = new_like(p.x)
    return _call(out, p, (reaches, out), _chunk(p, backward=False))


def _gradients(p: Params, reaches: Tensor | None, d_out: Tensor, with_d_x: bool) -> list[Tensor]:
    bias = p.weight.new_zeros(p.weight.shape[0]) if p.bias is None else p.bias

    def of(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.causal_conv1d(p._replace(x=x, weight=weight, bias=bias))

    pull_back = torch.func.vjp(of, p.x, p.weight, bias)[1]
    d_x, d_weight, d_bias = pull_back(d_out)
    return [d_x] * with_d_x + [depthwise_sums.as_parts(d_weight, d_bias)]


@_define(
    "backward",
    cases.for_backward,
    tuning=BackwardTuning,
    heuristic=_backward_heuristic,
    reference=_gradients,
    check=depthwise_sums.parts_add_up,
)
def backward(
    p: Params, reaches: Tensor | None, d_out: Tensor, with_d_x: bool = True
) -> Call[list[Tensor]]:
    """d_x if it is wanted, and the parts of the other gradients."""
    (batch, channels, length), chunk = p.x.shape, _chunk(p, backward=True)
    shape = batch * -(-length // chunk), p.weight.shape[1] + 1, channels
    d_x, parts = new_like(p.x) if with_d_x else None, p.x.new_empty(shape, dtype=torch.float32)
    results = [parts] if d_x is None else [d_x, parts]
    return _call(results, p, (reaches, d_out, d_x, parts), chunk, d_out)


@kernel(
    "_causal_conv1d_reaches",
    "causal_conv1d/reaches.cuh",
    "causal_conv1d::FindReaches",
    reference=reference.stored_reaches,
    example=lambda device, length=32768, sequences=16: (
        cases.offsets(device, length, sequences),
        torch.zeros(1, 1, length, device=device),
    ),
)
def find_reaches(offsets: Tensor, x: Tensor) -> Call[Tensor]:
    reaches, blocks = x.new_empty(x.shape[2], dtype=torch.int16), -(-x.shape[2] // 256)
    # Each warp checks all the offsets, so the grid is persistent.
    return Call(
        reaches,
        NoSpec(),
        (offsets, reaches),
        lambda _, gpu: torch.sym_min(blocks, gpu.multiprocessors),
    )
