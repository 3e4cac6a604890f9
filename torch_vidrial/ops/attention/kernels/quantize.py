"""The two passes ahead of FP8 attention. csrc/vidrial/attention/fp8/format.cuh has their format."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention.kernels import cases, sequences
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import E4M3, example_of, kernel

BLOCK_KEYS, CHANNELS, _ROWS_OF_ONES = 256, 128, 8
_SAMPLES, _GROUPS, _GOLDEN_RATIO = 128, 8, 0x9E3779B9


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    aligned: bool  # whether rows are multiples of 16 bytes


def _spec_of(p: Params) -> Spec:
    return Spec(p.q.dtype, bool(p.q.shape[3] % 8 == 0 and p.v.shape[3] % 8 == 0))


def _sequence_arguments(p: Params) -> tuple[Any, ...]:
    return p.sequences, p.q.shape[2], p.k.shape[2], *sequences.ragged_arguments(p)


def _rows(x: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> Iterator[tuple[int, slice]]:
    """For the references: each sequence's place in the batch, and its rows there."""
    if offsets is not None:
        ends = offsets.clamp(0, x.shape[2]).tolist()
        return ((0, slice(*ends[i : i + 2])) for i in range(len(ends) - 1))
    counts = [x.shape[2]] * len(x) if lengths is None else lengths.clamp(0, x.shape[2]).tolist()
    return enumerate(slice(0, count) for count in counts)


def _sequences_of(p: Params) -> Iterator[tuple[tuple[int, slice], tuple[int, slice]]]:
    queries, keys = _rows(p.q, p.q_lengths, p.q_offsets), _rows(p.k, p.kv_lengths, p.kv_offsets)
    return zip(queries, keys, strict=True)


def _widened(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.pad(wide, (0, CHANNELS - x.shape[-1]))


def smoothing_reference(p: Params) -> Tensor:
    number, key_heads = torch.arange(_SAMPLES, device=p.q.device), p.k.shape[1]

    def sample(x: Tensor) -> Tensor:
        row = ((number + 1) * _GOLDEN_RATIO % 2**32 * x.shape[1]) >> 32
        x = F.pad(x, (0, 0, 0, 1)).unflatten(0, (key_heads, -1))
        return _widened(x[:, number % x.shape[1], row]).nan_to_num(0, 0, 0)

    def average(x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, _GROUPS)).mean(1).sort(1).values[:, _GROUPS // 2]

    def relative(x: Tensor) -> Tensor:
        sizes = average(x.abs())
        return sizes / sizes.mean(1, keepdim=True).clamp(min=1e-30) + 1 / 8

    found = []
    for (batch, rows), (_, keys) in _sequences_of(p):
        q, k = sample(p.q[batch, :, rows]), sample(p.k[batch, :, keys])
        signs = 1 - 2 * (torch.arange(q.shape[2], device=q.device) ** 2 * _GOLDEN_RATIO >> 31 & 1)
        factors = signs * (relative(q) / relative(k - average(k)[:, None])).sqrt()
        found.append(torch.stack([average(k), factors, 1 / factors], 1))
    return torch.stack(found)


@kernel(
    "_attention_smoothing",
    "attention/fp8/smoothing.cuh",
    "attention::FindSmoothing",
    capabilities=[90],
    reference=smoothing_reference,
    example=example_of(cases.fp8_example),
)
def find_smoothing(p: Params) -> Call[Tensor]:
    """The keys' mean and factor, and the queries' factor: (sequences, key heads, 3, channels)."""
    spec, shape = _spec_of(p), (p.sequences, p.k.shape[1])
    result = p.q.new_empty((*shape, 3, CHANNELS), dtype=torch.float32)
    arguments = p.q, p.k, result, *_sequence_arguments(p)
    return Call(result, spec, arguments, lambda tuning, gpu: shape[0] * shape[1])


def _check(found: list[Tensor], exact: list[Tensor], p: Params, smoothing: Tensor) -> None:
    """A rotation keeps the keys' products with one another, and so those judge them."""
    k, v, scales = (x.double() for x in found)
    assert (v[:, :, CHANNELS:] == 1).all(), "the rows of ones are off"
    k, v = k * scales[..., :1, None], v[:, :, :CHANNELS] * scales[..., 1:, None]
    v = v.unflatten(3, (-1, 4, 2, 2)).transpose(4, 5).flatten(3).mT
    k, v = (x.transpose(0, 1).flatten(1, 2) for x in (k, v))
    for number, (_, (batch, keys)) in enumerate(_sequences_of(p)):
        first = ((batch * p.k.shape[2] + keys.start) // BLOCK_KEYS + number) * BLOCK_KEYS
        own = slice(first, first + keys.stop - keys.start)
        given, values = (_widened(x[batch, :, keys]) for x in exact)
        smooth = (given - smoothing[number, :, :1]) * smoothing[number, :, 1:2]
        products, right = (x[:, ::61] @ x.mT for x in (k[:, own], smooth * CHANNELS**0.5))
        assert (products - right).norm() <= 0.02 * right.norm(), "the keys are off"
        torch.testing.assert_close(
            v[:, own], values, rtol=0.063, atol=1e-5 * p.v.abs().max().item()
        )


@functools.wraps(cases.fp8_example)
def _example(device: str, **case: Any) -> tuple[Params, Tensor]:
    p = cases.fp8_example(device, **case)
    planned: Tensor = find_smoothing.definition.plan(p).result
    return p, planned if planned.is_meta else smoothing_reference(p)


@kernel(
    "_attention_quantize",
    "attention/fp8/quantize.cuh",
    "attention::Quantize",
    reference=lambda p, smoothing: [p.k, p.v],
    check=_check,
    capabilities=[90],
    example=_example,
)
def quantize(p: Params, smoothing: Tensor) -> Call[list[Tensor]]:
    """The blocks of keys, those of values, and their scales."""
    batch, key_heads, keys, _ = p.k.shape
    blocks = batch * keys // BLOCK_KEYS + p.sequences, key_heads
    results = [
        p.k.new_empty((*blocks, BLOCK_KEYS, CHANNELS), dtype=torch.int8),
        p.k.new_empty((*blocks, CHANNELS + _ROWS_OF_ONES, BLOCK_KEYS), dtype=E4M3),
        p.k.new_empty((*blocks, 2), dtype=torch.float32),
    ]
    arguments = p.k, p.v, smoothing, *results, *_sequence_arguments(p)
    return Call(results, _spec_of(p), arguments, lambda tuning, gpu: gpu.multiprocessors)


def source_arguments(p: Params) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    """Runs both passes. Returns the keys, the values and the parameters of their Source."""
    if p.q.is_meta:  # for a plan alone
        return p.k, p.v, ()
    smoothing = find_smoothing(p)
    k, v, scales = quantize(p, smoothing)
    stride = p.k.shape[2] if p.q_offsets is None else 0
    return k, v, (smoothing, scales, stride, p.q.shape[1] // p.k.shape[1])
