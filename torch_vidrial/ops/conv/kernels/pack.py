"""The copy that brings an image or a weight into the form that the implicit GEMMs read.

A packed tensor is channels-last and dense, and zeros pad each group's channels to 16 bytes.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.conv import layouts
from torch_vidrial.ops.conv.kernels import planning
from torch_vidrial.ops.conv.kernels.planning import PIECE


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    block_pixels: int = 128
    block_pieces: int = 8


def _reference(x: Tensor, groups: int, transposes: bool) -> Tensor:
    x = (x.transpose(0, 1) if transposes else x).unflatten(1, (groups, -1))
    x = F.pad(x.movedim(2, -1), (0, -x.shape[2] % PIECE)).movedim(-1, 2)
    if transposes:
        return x.transpose(0, 1).flatten(0, 1).flip(*range(2, x.dim() - 1))
    return x.flatten(1, 2)


def _example(
    device: str, batch: int = 1, channels: int = 128, size: int = 512, groups: int = 1
) -> tuple[Any, ...]:
    return torch.randn(batch, channels, size, size, device=device).bfloat16(), groups, False


@kernel("_conv_pack", "conv/pack.cuh", "conv::Pack", reference=_reference, example=_example)
def pack(x: Tensor, groups: int, transposes: bool) -> Call[Tensor]:
    """If it `transposes` a weight, the result is that of the input's gradient: each group's input
    and output channels trade places, and the taps are reversed."""
    x = x.transpose(0, 1) if transposes else x
    (count, channels, *sizes), spec = x.shape, Spec(x.dtype)
    padded, pixels = planning.round_up(channels // groups, PIECE), math.prod(sizes)
    if transposes:
        result = layouts.new_image(x, (groups * count, padded, *sizes), True)
        strides = count * pixels * padded, pixels * padded, padded, 1
    else:
        result = layouts.new_image(x, (count, groups * padded, *sizes), True)
        strides = padded, pixels * groups * padded, groups * padded, 1
    interleaved = count if x.stride(0) == 1 else 1
    arguments = (
        planning.as_ndhwc(x),
        result.as_strided((groups, count, pixels, padded), strides),
        *planning.fast_divmod(*planning.from_w(sizes, 1), interleaved, padded // PIECE),
        transposes,
    )
    across = -(-groups * padded // (PIECE * spec.block_pieces))
    blocks = across * -(-count * pixels // spec.block_pixels)
    return Call(result, spec, arguments, lambda tuning, gpu: blocks)


def is_packed(x: Tensor, groups: int) -> bool:
    step = 1
    for dim in layouts.channels_last_order(x.dim()):
        if x.stride(dim) != step and x.shape[dim] != 1:
            return False
        step *= x.shape[dim]
    return x.shape[1] % (groups * PIECE) == 0


def packed(x: Tensor, groups: int = 1) -> Tensor:
    return x if is_packed(x, groups) else pack(x, groups, False)


def unpadded(x: Tensor, groups: int, channels: int) -> Tensor:
    """With so many channels a group."""
    return x.unflatten(1, (groups, -1))[:, :, :channels].flatten(1, 2)
