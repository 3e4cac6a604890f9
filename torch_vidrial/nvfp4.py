"""Weights in NVIDIA's NVFP4 format: e2m1 codes, an e4m3 scale for each 16, and one global scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops.nvfp4 import op, params, reference
from torch_vidrial.ops.nvfp4.kernels import conversion

__all__ = ["Quantized", "dequantize", "matmul", "quantize"]


class Quantized(NamedTuple):
    """An (N, K) weight, in the tensors that a checkpoint holds."""

    codes: Tensor  # uint8 (N, K / 2), with the first of two codes in a byte's low bits
    scales: Tensor  # float8_e4m3fn (N, K / 16)
    global_scale: Tensor  # one float32


def quantize(weight: Tensor, *, global_scale: Tensor | None = None) -> Quantized:
    """Rounds an (N, K) weight. By default its largest magnitude gets the largest code and scale."""
    params.check_weight(weight)
    weight = weight.detach()
    if global_scale is None:
        largest = weight.new_zeros(())
        if weight.numel():
            largest = torch.linalg.vector_norm(weight, torch.inf)
        # By a tensor: on a GPU, dividing by a number would multiply by its rounded reciprocal.
        span = largest.new_full(
            (), reference.LARGEST_CODE * reference.LARGEST_SCALE, dtype=torch.float32
        )
        global_scale = (largest.float() / span).where(largest != 0, 1)
    params.check_global_scale(global_scale, "weight", weight)
    codes, scales = conversion.quantize(weight, global_scale.detach())
    return Quantized(codes, scales.view(torch.float8_e4m3fn), global_scale)


def dequantize(
    codes: Tensor, scales: Tensor, global_scale: Tensor, *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The (N, K) weight: each code times its block's scale and the global one."""
    quantized = _as_bytes(codes, scales, global_scale)
    params.check_quantized(*quantized)
    weight: Tensor = conversion.dequantize(*quantized, dtype)
    return weight


def matmul(a: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """`F.linear(a, weight)`, with the weight expanded only in registers. It is forward only."""
    weight = _as_bytes(codes, scales, global_scale)
    if not isinstance(a, Tensor) or a.dim() != 2:  # so that an error has the caller's shapes
        params.check_quantized(*weight)
        params.check_activations(a, codes)
    out: Tensor = op.matmul(a if a.dim() == 2 else a[None].flatten(0, -2), *weight)
    return out if a.dim() == 2 else out.view(*a.shape[:-1], codes.shape[0])


def _as_bytes(codes: Tensor, scales: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    codes = codes.view(torch.uint8) if codes.dtype == torch.float4_e2m1fn_x2 else codes
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e4m3fn else scales
    return codes, scales, global_scale
