"""To and from NVFP4."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops.nvfp4 import params, reference
from torch_vidrial.ops.nvfp4.kernels import conversion


class Quantized(NamedTuple):
    """An (N, K) matrix or a batch of them, in the tensors that a checkpoint holds."""

    codes: Tensor  # uint8 (..., N, K / 2), with the first of two codes in a byte's low bits
    scales: Tensor  # float8_e4m3fn (..., N, K / 16)
    global_scale: Tensor  # float32: one for each matrix, or one for all


def quantize(weight: Tensor, *, global_scale: Tensor | None = None) -> Quantized:
    """Rounds (..., N, K) weights or activations.

    By default the largest magnitude of each matrix gets the largest code and scale.
    """
    params.check_weight(weight)
    weight = weight.detach()
    if global_scale is None:
        if weight.numel():
            largest = torch.linalg.vector_norm(weight, torch.inf, (-2, -1))
        else:
            largest = weight.new_zeros(weight.shape[:-2])
        # By a tensor: on a GPU, dividing by a number would multiply by its rounded reciprocal.
        span = largest.new_full(
            (), reference.LARGEST_CODE * reference.LARGEST_SCALE, dtype=torch.float32
        )
        global_scale = (largest.float() / span).where(largest != 0, 1)
    params.check_global_scale(global_scale, "weight", weight)
    found = conversion.quantize(_with_one_batch(weight), _flat(global_scale.detach()))
    codes, scales = (x.view(*weight.shape[:-1], x.shape[-1]) for x in found)
    return Quantized(codes, scales.view(torch.float8_e4m3fn), global_scale)


def dequantize(
    codes: Tensor, scales: Tensor, global_scale: Tensor, *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The (..., N, K) values: each code times its block's scale and the global one."""
    codes, scales, _ = as_bytes(codes, scales, global_scale)
    params.check_quantized(codes, scales, global_scale)
    blocks = _with_one_batch(codes), _with_one_batch(scales)
    values: Tensor = conversion.dequantize(*blocks, _flat(global_scale), dtype)
    return values if codes.dim() <= 3 else values.unflatten(0, codes.shape[:-2])


def as_bytes(codes: Tensor, scales: Tensor, global_scale: Tensor) -> params.Weight:
    """As the ops take them. Whatever is wrong stays so, for their checks to name."""
    if isinstance(codes, Tensor) and codes.dtype == torch.float4_e2m1fn_x2:
        codes = codes.view(torch.uint8)
    if isinstance(scales, Tensor) and scales.dtype == torch.float8_e4m3fn:
        scales = scales.view(torch.uint8)
    return codes, scales, global_scale


def _with_one_batch(x: Tensor) -> Tensor:
    return x if x.dim() <= 3 else x.flatten(0, -3)


def _flat(global_scale: Tensor) -> Tensor:
    return global_scale if global_scale.dim() <= 1 else global_scale.flatten()
