"""What the plans of the implicit GEMMs share. Their kernels see every image in three dimensions."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.conv.params import AnyParams, output_shape

PIECE = 8  # channels in 16 bytes
_MOST_TMA_STRIDE = 8


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def fast_divmod(*divisors: int) -> list[int]:
    """The arguments of a FastDivmod of conv/fast_divmod.cuh, for each."""
    shifts = [(divisor - 1).bit_length() for divisor in divisors]
    return [
        x for n, s in zip(divisors, shifts, strict=True) for x in (n, -(-(1 << 30 + s) // n), s)
    ]


def from_w(values: Sequence[int], otherwise: int) -> list[int]:
    """For W, H and D."""
    return [*reversed(values), *[otherwise] * (3 - len(values))]


def as_ndhwc(image: Tensor) -> Tensor:
    def moved(values: Sequence[int], otherwise: int) -> tuple[int, ...]:
        return values[0], *from_w(values[2:], otherwise)[::-1], values[1]

    return image.as_strided(moved(image.shape, 1), moved(image.stride(), 0))


def by_group(packed: Tensor, groups: int) -> Tensor:
    """(groups, pixels, channels) of a packed image."""
    channels, pixels = packed.shape[1], packed.shape[0] * math.prod(packed.shape[2:])
    return packed.as_strided(
        (groups, pixels, channels // groups), (channels // groups, channels, 1)
    )


def _corners(p: AnyParams, halo: int) -> tuple[list[int], list[int]]:
    axes = zip(p.end_padding, p.dilation, p.weight.shape[2:], strict=True)
    upper = from_w([after - dilation * (taps - 1) for after, dilation, taps in axes], 0)
    return from_w([-before for before in p.padding], 0), [upper[0] + halo, *upper[1:]]


def tma_reaches(p: AnyParams, halo: int = 0) -> bool:
    """Whether the GPU has TMA, and the windows fit an im2col map: see core/im2col_tma.cuh."""
    if jit.on_gpu(p.input) and not jit.target_of(p.input.get_device()).generation.has_tma:
        return False
    half, (lower, upper) = 1 << (16 // len(p.stride) - 1), _corners(p, halo)
    offsets = (d * (taps - 1) for d, taps in zip(p.dilation, p.weight.shape[2:], strict=True))
    return (
        all(-half <= corner < half for corner in lower + upper)
        and all(offset < 2 * half for offset in offsets)
        and max(p.stride) <= _MOST_TMA_STRIDE
    )


def windows(p: AnyParams, halo: int = 0) -> list[int]:
    """How many an image has along W, H and D."""
    width, *others = from_w(output_shape(p)[2:], 1)
    return [width + halo, *others]


def im2col_arguments(p: AnyParams, tap_cols: int, halo: int = 0) -> tuple[Any, ...]:
    """The packed input, its Traversal, and an Im2col of conv/operands.cuh."""
    lower, upper = _corners(p, halo)
    return (
        as_ndhwc(p.input),
        *(len(p.stride), *lower, *upper, *from_w(p.stride, 1)),
        *fast_divmod(*windows(p, halo), *from_w(p.weight.shape[2:], 1)),
        *from_w(p.dilation, 1),
        *fast_divmod(tap_cols),
        p.input.shape[1] // p.groups,
    )
