"""NVFP4 in plain PyTorch. The ops pass e4m3 scales as their bytes."""

import torch
from torch import Tensor

from torch_vidrial.ops.matmul import reference

BLOCK = 16
LARGEST_CODE, LARGEST_SCALE, _SMALLEST_SCALE = 6, 448, 2**-9
# The magnitudes at which the next code begins. A tie goes to the even one.
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def quantize(weight: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks, global_scale = weight.float().unflatten(1, (-1, BLOCK)), global_scale.float()
    wanted = blocks.abs().amax(2, keepdim=True) / (LARGEST_CODE * global_scale)
    scales = wanted.where(wanted != 0, 1).clamp(_SMALLEST_SCALE, LARGEST_SCALE)
    scales = scales.to(torch.float8_e4m3fn)
    x = (blocks / (scales.float() * global_scale)).flatten(1)
    codes, size = 8 * (x < 0).byte(), x.abs()
    for code, midpoint in enumerate(_MIDPOINTS):
        codes += size >= midpoint if code % 2 else size > midpoint
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.squeeze(2).view(torch.uint8)


def dequantize(codes: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype) -> Tensor:
    codes = torch.stack([codes & 15, codes >> 4], 2).view(*scales.shape, BLOCK)
    exponent, mantissa = (codes >> 1 & 3).to(global_scale.dtype), codes & 1
    size = torch.where(exponent == 0, mantissa / 2, (2 + mantissa) * exponent.exp2() / 4)
    unit = scales.view(torch.float8_e4m3fn).to(global_scale.dtype) * global_scale
    return (size.where(codes < 8, -size) * unit[..., None]).flatten(1).to(dtype)


def matmul(a: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """The global scale goes on the sum, for a weight or a sum may not fit a's dtype."""
    wide = torch.promote_types(a.dtype, torch.float32)
    unscaled = dequantize(codes, scales, torch.ones_like(global_scale), wide)
    return (reference.matmul(a.to(wide), unscaled.T) * global_scale.to(wide)).to(a.dtype)
