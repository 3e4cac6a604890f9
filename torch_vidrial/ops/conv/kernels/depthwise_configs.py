"""The Spec and the Tuning of the depthwise kernels, and how they cut a convolution into tiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.program import VOID, CppType
from torch_vidrial.ops.conv.params import AnyParams
from torch_vidrial.tuning.space import choices, unrecorded

_MOST_TAPS = 64  # of a slice of the filter, which a thread keeps in registers


@dataclass(frozen=True)
class Spec:
    """Taps are those of a slice. A step is the stride, or 0 for any stride and dilation."""

    dtype: torch.dtype
    channels_last: bool  # or else the input's columns are contiguous
    transposed: bool
    sliced: bool
    depth_taps: int
    row_taps: int
    col_taps: int
    depth_step: int
    row_step: int
    col_step: int
    function: CppType = unrecorded(VOID)

    @property
    def channels(self) -> int:
        """Of a block."""
        return 32 if self.channels_last else 4

    @property
    def tiles(self) -> int:
        """Of each of those channels, at a time."""
        return 128 // self.channels

    @property
    def taps(self) -> int:
        return self.depth_taps * self.row_taps * self.col_taps


@dataclass(frozen=True)
class Tuning:
    rows: int = choices(4, 1, 2, 7, 8)  # of a thread's tile of outputs
    cols: int = choices(8, 2, 4, 7, 16)
    blocks_per_sm: int = choices(4, 3, 2)


class Axis(NamedTuple):
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def axes_of(p: AnyParams) -> list[Axis]:
    """Depth, rows and columns."""
    own = list(map(Axis, p.weight.shape[2:], p.stride, p.padding, p.dilation))
    return [Axis()] * (3 - len(own)) + own


def as_volume(x: Tensor) -> Tensor:
    """With five dimensions."""
    shape, strides, missing = x.shape, x.stride(), 5 - x.dim()
    return x.as_strided(
        (*shape[:2], *[1] * missing, *shape[2:]), (*strides[:2], *[0] * missing, *strides[2:])
    )


def spec_of(p: AnyParams, source: Tensor, transposed: bool, function: CppType = VOID) -> Spec:
    """`source` is the tensor over which the filter slides."""
    taps, steps = list[int](), list[int]()
    for axis in reversed(axes_of(p)):
        whole, room = int(axis.taps), _MOST_TAPS // math.prod(taps)
        taps.insert(0, max(n for n in range(1, room + 1) if whole % n == 0))
        # A later slice would start in another phase of the stride.
        longest = 1 if transposed and taps[0] < whole else 2
        shares = axis.stride <= longest and (axis.dilation == 1 or whole == 1)
        steps.insert(0, axis.stride if shares else 0)
    has_multiplier = transposed and p.weight.shape[0] != p.groups
    sliced = has_multiplier or math.prod(taps) != math.prod(p.weight.shape[2:])
    return Spec(source.dtype, source.stride(-1) != 1, transposed, sliced, *taps, *steps, function)  # type: ignore[arg-type,call-arg]


def tiles_in(shape: tuple[int, ...], p: AnyParams, spec: Spec, tuning: Tuning) -> int:
    """Of one channel of a result with five dimensions, as depthwise_tiles.cuh counts them."""
    count, steps = shape[0], (spec.depth_step, spec.row_step, spec.col_step)
    for size, outputs, step, axis in zip(
        shape[2:], (1, tuning.rows, tuning.cols), steps, axes_of(p), strict=True
    ):
        phases = step if spec.transposed and step else 1
        count *= -(-(size + axis.padding % phases) // (-(-outputs // phases) * phases))
    return count


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return 4 <= tuning.rows * tuning.cols <= 56 and (tuning.rows == 1) == (spec.row_taps == 1)


def _tile(spec: Spec) -> tuple[int, int]:
    if spec.row_taps == 1:
        return 1, 16 if spec.channels_last and spec.col_step else 4
    if not (spec.row_step and spec.col_step):
        return 2, 2
    if not spec.channels_last:
        return 7, 2
    if spec.col_step == 2 and not spec.transposed:
        return 4, 4
    return 4, 7 if spec.col_taps == 7 else 8  # ConvNeXt's images are multiples of 7


def heuristic(spec: Spec, gpu: Target, of_weight: bool = False) -> Tuning:
    """It reads no size, so that a new image never compiles again.

    It takes as many blocks as leave enough registers.
    """
    rows, cols = _tile(spec)
    if spec.taps <= 9:
        return Tuning(rows, cols, 4)
    if (spec.depth_step, spec.row_step, spec.col_step) != (1, 1, 1):
        return Tuning(rows, cols, 2)
    has_room = rows * cols <= (16 if spec.transposed else 28) and not of_weight
    return Tuning(rows, cols, 4 if has_room else 3)
