"""The configs of Split-D, csrc/vidrial/attention/split_d, on both generations."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers
from torch_vidrial.ops.attention.kernels import configs
from torch_vidrial.ops.attention.kernels.variants import ROWS_PER_WARPGROUP

MOST_SLICES = 5
_MOST_STAGES = 8
_MOST_REGISTERS, _BESIDE_TILES = 232, 32  # addresses and the softmax take the latter
# Fitted on an H200. The unit of time is one column of a product of 64 x 64 scores.
_BYTES_FROM_L2 = 80  # that reach an SM in that time
_START_OF_A_STEP, _START_OF_A_CHUNK = 100, 8
_ALONE = 1.3  # with one warpgroup, nothing runs under its softmax


class _Shape(NamedTuple):
    """What the forward's and the backward's Tunings have in common."""

    warpgroups: int
    tile: int
    depth: int
    slices: int
    row_stages: tuple[int, ...]  # for each product that makes scores or their gradients
    stages: int = 0


def _shape_of(spec: Any, tuning: Any) -> _Shape:
    forward = isinstance(tuning, configs.ForwardTuning)
    rows = (tuning.query_stages,) if forward else (tuning.resident_stages, tuning.value_stages)
    own = tuning.warpgroups, tuning.tile, tuning.depth, tuning.slices
    return _Shape(*own, rows[: len(_sizes(spec)[0])], tuning.stages)


def _tuning_of(spec: Any, shape: _Shape) -> Any:
    warpgroups, tile, depth, slices, (first, *second), stages = shape
    same: dict[str, Any] = {"staged_output": False, "depth": depth, "slices": slices}
    if isinstance(spec, configs.ForwardSpec):
        same |= {"overlap": False, "ping_pong": warpgroups > 1}
        return configs.ForwardTuning(warpgroups, tile, stages, first, **same)
    return configs.BackwardTuning(warpgroups, tile, stages, (*second, 1)[0], first, **same)


def _sizes(spec: Any) -> tuple[list[int], list[int]]:
    """Those that a step multiplies over, and those of its sums."""
    head, value = spec.head_size, spec.value_size
    if isinstance(spec, configs.ForwardSpec):
        return [head], [value]
    return [head] + [value] * spec.sums_scored, [head] * spec.sums_scored + [value] * spec.of_values


def _chunks(spec: Any, shape: _Shape) -> tuple[list[int], list[int]]:
    """Of those, in one block."""
    (whole, summed), across = _sizes(spec), shape.depth * shape.slices
    return [-(-n // shape.depth) for n in whole], [-(-n // across) for n in summed]


def _chunk_bytes(spec: Any, shape: _Shape) -> tuple[int, int]:
    """Of the block's rows, and of the streamed columns."""
    streamed = 2 * spec.parts if spec.parts > 1 else spec.dtype.itemsize
    streamed += getattr(spec, "fp8_cache", False)  # a stage of it waits to be widened
    rows = shape.warpgroups * ROWS_PER_WARPGROUP * spec.dtype.itemsize
    return rows * shape.depth, shape.tile * streamed * shape.depth


def _shared_bytes(spec: Any, shape: _Shape) -> int:
    rows, columns = _chunk_bytes(spec, shape)
    stage = shape.warpgroups * ROWS_PER_WARPGROUP * shape.tile * spec.mask_type.itemsize
    bias = spec.mask_type.is_floating_point * ((1 if shape.tile == 16 else 2) * stage + 1024)
    statistics = getattr(spec, "by_keys", False) * 3 * (12 * shape.tile + 128)
    # Each pipeline's barriers are padded to the tiles' alignment.
    others = 1024 * (len(shape.row_stages) + -(-(statistics + 512) // 1024))
    others += 1024 * getattr(spec, "fp8_cache", False)
    return rows * sum(shape.row_stages) + columns * shape.stages + bias + others


def shared_bytes(spec: Any, tuning: Any) -> int:
    """At most."""
    return _shared_bytes(spec, _shape_of(spec, tuning))


def _registers(spec: Any, shape: _Shape) -> int:
    (whole, summed), tile, depth = _chunks(spec, shape), shape.tile, shape.depth
    scores = len(whole) + (len(whole) > 1 and (spec.softcap or not spec.linear))
    most = scores * tile // 2
    if spec.dtype.itemsize == 4:  # the operand in parts, first of the rows and then of the weights
        words = max(spec.parts, 2)
        summing = (len(summed) - 1) * tile // 2 + words * tile // 4 + depth // 2
        most = max(most + words * depth // 4, summing)
        most += 48 * (spec.parts == 1)  # the columns are then split in registers too
    variants = 8 * (spec.masked + spec.alibi + spec.ragged) + 24 * spec.dropout
    variants += 16 * (len(whole) == 1 and (spec.softcap or bool(spec.score_mod)))
    return sum(summed) * depth // 2 + most + variants + _BESIDE_TILES


def _fits(spec: Any, shape: _Shape, gpu: Target) -> bool:
    available = min(registers.of_consumers(shape.warpgroups, gpu), _MOST_REGISTERS)
    available -= 0 if gpu.generation.has_wgmma else 16  # for operands on their way to mma.sync
    fits = _registers(spec, shape) <= available and not getattr(spec, "fused", False)
    if getattr(spec, "fp8_cache", False) and spec.page_rows == 1:
        fits &= shape.depth == 128  # a box of one key must fill a line
    return fits and _shared_bytes(spec, shape) <= gpu.shared_bytes


def valid(spec: Any, tuning: Any, gpu: Target) -> bool:
    shape = _shape_of(spec, tuning)
    line = spec.dtype.itemsize * shape.depth  # which a box of one key must fill
    sliced = 0 < shape.slices <= MOST_SLICES and shape.depth % 32 == 0 and line >= 128
    if tuning != _tuning_of(spec, shape) or not sliced:
        return False
    # A 16-bit product keeps one chunk while it starts the next.
    least = 2 if spec.dtype.itemsize == 2 else 1
    whole = _chunks(spec, shape)[0]
    enough = all(n >= min(least, most) for n, most in zip(shape.row_stages, whole, strict=True))
    return enough and shape.stages >= 2 and _fits(spec, shape, gpu)


def _time(spec: Any, shape: _Shape) -> float:
    """Of 64 x 64 scores in one slice, roughly: that of the tensor cores, and that of the loads."""
    (whole, summed), (rows, columns) = _chunks(spec, shape), _chunk_bytes(spec, shape)
    chunks, products = sum(whole) + sum(summed), spec.parts * (spec.parts + 1) // 2
    # A product with under 64 columns takes as long as one with 64.
    multiplied = sum(whole) * max(64 / shape.tile, 1) * shape.depth
    multiplied += sum(summed) * max(64, shape.depth)
    starts = (_START_OF_A_STEP + chunks * _START_OF_A_CHUNK) * 64 / shape.tile
    computing = (products * multiplied + starts) * (_ALONE if shape.warpgroups == 1 else 1)

    reloads = [(n, stages) for n, stages in zip(whole, shape.row_stages, strict=True) if stages < n]
    loaded = rows * sum(n for n, _ in reloads) + chunks * columns
    loading = loaded / _BYTES_FROM_L2 * 64 / (shape.warpgroups * shape.tile)
    fewest = min([shape.stages - 1, *(stages for _, stages in reloads)])
    waiting = 1 + 0.5 / fewest**2 / products
    return float(waiting * (computing**3 + loading**3) ** (1 / 3))


def column_time(spec: Any, tuning: Any) -> float:
    """That a block takes for each column."""
    return float(_time(spec, _shape_of(spec, tuning)) * tuning.warpgroups)


def _shapes(spec: Any, gpu: Target) -> Iterator[_Shape]:
    """Each with as many stages of columns as fit."""
    depths = (64, 128) if spec.dtype.itemsize == 2 else (64, 32)
    for own in itertools.product((2, 1), configs.TILES, depths, range(1, MOST_SLICES + 1)):
        whole = _chunks(spec, _Shape(*own, ()))[0]
        for rows in itertools.product(*(dict.fromkeys((n, min(n, 3), min(n, 2))) for n in whole)):
            shapes = (_Shape(*own, rows, n) for n in range(_MOST_STAGES, 1, -1))
            yield from itertools.islice((x for x in shapes if _fits(spec, x, gpu)), 1)


@functools.lru_cache(256)
def preferred(spec: Any, gpu: Target) -> list[Any]:
    """The fastest first, by an estimate."""
    ranked = sorted(_shapes(spec, gpu), key=lambda x: x.slices * _time(spec, x))
    return [_tuning_of(spec, shape) for shape in ranked]


def defaults(spec: Any, gpu: Target) -> list[Any]:
    """The fastest, and for calls that leave SMs idle the fastest with fewer rows."""
    found: dict[int, Any] = {}
    for tuning in preferred(spec, gpu):
        if tuning.warpgroups < min(found, default=3):
            found[tuning.warpgroups] = tuning
    return list(found.values())
