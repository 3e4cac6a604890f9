"""Inputs for the command line, and the shapes that the default configs are measured on."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.conv.params import GradientParams, Params, geometry, output_shape


def _image(device: str, dtype: torch.dtype, count: int, channels: int, *sizes: int) -> Tensor:
    return torch.randn(count, *sizes, channels, device=device, dtype=dtype).movedim(-1, 1)


def example(
    device: str,
    batch: int = 1,
    channels: int = 128,
    out_channels: int | None = None,
    size: int = 512,
    dims: int = 2,
    taps: int = 3,
    stride: int = 1,
    groups: int = 1,
    dtype: torch.dtype = torch.bfloat16,
) -> Params:
    """Channels last. `size` and `taps` are those of each dimension."""
    filters, padding = out_channels or channels, [taps // 2] * dims
    input = _image(device, dtype, batch, channels, *[size] * dims)
    weight = _image(device, dtype, filters, channels // groups, *[taps] * dims)
    bias = torch.randn(filters, device=device, dtype=dtype)
    return Params(input, weight, bias, [stride] * dims, padding, padding, [1] * dims, groups)


def of_gradients(p: Params) -> GradientParams:
    d_out = _image(str(p.input.device), p.input.dtype, *output_shape(p))
    return GradientParams(d_out, p.input, p.weight, *geometry(p), True, True, True)


CASES: list[dict[str, Any]] = [
    {"batch": 128, "channels": 64, "size": 56},
    {"batch": 128, "channels": 256, "size": 14},
    {"batch": 4, "channels": 320, "size": 128},
    {"channels": 128, "size": 1024},
    {"channels": 96, "size": 96, "dims": 3},
    {"batch": 128, "channels": 8, "out_channels": 64, "size": 224, "taps": 7, "stride": 2},
]
