"""NVFP4 in plain PyTorch. The ops pass e4m3 scales as their bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.params import GroupedParams, sums_dtype
from torch_vidrial.ops.nvfp4.params import BLOCK, ExpandParams, Product
from torch_vidrial.tracing.interpreter import Values

LARGEST_CODE, LARGEST_SCALE, _SMALLEST_SCALE = 6, 448, 2**-9
# The magnitudes at which the next code begins. A tie goes to the even one.
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _by_matrix(global_scale: Tensor) -> Tensor:
    """To broadcast over (..., rows, blocks, BLOCK)."""
    return global_scale[..., None, None, None] if global_scale.numel() != 1 else global_scale


def quantize(weight: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.float().unflatten(-1, (weight.shape[-1] // BLOCK, BLOCK))
    global_scale = _by_matrix(global_scale.float())
    wanted = blocks.abs().amax(-1, keepdim=True) / (LARGEST_CODE * global_scale)
    scales = wanted.where(wanted != 0, 1).clamp(_SMALLEST_SCALE, LARGEST_SCALE)
    scales = scales.to(torch.float8_e4m3fn)
    x = (blocks / (scales.float() * global_scale)).flatten(-2)
    codes, size = 8 * (x < 0).byte(), x.abs()
    for code, midpoint in enumerate(_MIDPOINTS):
        codes += size >= midpoint if code % 2 else size > midpoint
    return codes[..., ::2] | codes[..., 1::2] << 4, scales.squeeze(-1).view(torch.uint8)


def dequantize(codes: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype) -> Tensor:
    codes = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, BLOCK)
    exponent, mantissa = (codes >> 1 & 3).to(global_scale.dtype), codes & 1
    size = torch.where(exponent == 0, mantissa / 2, (2 + mantissa) * exponent.exp2() / 4)
    unit = scales.view(torch.float8_e4m3fn).to(global_scale.dtype)[..., None]
    return (size.where(codes < 8, -size) * (unit * _by_matrix(global_scale))).flatten(-2).to(dtype)


def expand(p: ExpandParams) -> Tensor:
    """With no global scale, which either 16-bit dtype holds exactly."""
    return dequantize(p.codes, p.scales, p.codes.new_ones((), dtype=torch.float32), p.dtype)


def product(p: Product) -> Tensor:
    return expanded_product(p, [expand(ExpandParams(*weight[:2])) for weight in p.weights])


def expanded_product(p: Product, expanded: list[Tensor]) -> Tensor:
    """The global scales go on the sums, for a weight or a sum may not fit a's dtype."""
    wide = sums_dtype(p.a)
    a, rows = p.a.to(wide), torch.arange(p.a.shape[0], device=p.a.device)[:, None]

    def by_row(x: Tensor) -> Tensor:
        """From a row of x for each expert, or one for all. Past the last expert it gives zeros."""
        if p.offs is None:
            return x.to(wide)
        return F.pad(x.to(wide).expand(p.experts, -1), (0, 0, 0, 1))[(rows >= p.offs).sum(1)]

    def sums_of(weight: Tensor, global_scale: Tensor) -> Tensor:
        b, factor = weight.to(wide).mT, by_row(global_scale.reshape(-1, 1))
        if p.a_global_scale is not None:
            factor = factor * p.a_global_scale[:, None].where(factor != 0, 0)
        if p.offs is None:
            return reference.matmul(a, b) * factor
        return reference.grouped_matmul(GroupedParams(a, b, p.offs)) * factor

    out, *up = (sums_of(x, weight[2]) for x, weight in zip(expanded, p.weights, strict=True))
    if p.activation is not None:
        out = Values(p.activation, [out]).result * up[0]
    return (out if p.bias is None else out + by_row(p.bias)).to(p.out_dtype)
