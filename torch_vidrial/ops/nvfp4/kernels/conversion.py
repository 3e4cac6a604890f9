"""The ops of csrc/vidrial/nvfp4/conversion.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call, Result
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.nvfp4 import params, reference
from torch_vidrial.ops.nvfp4.kernels import cases

_THREADS = 128
_SHARED: dict[str, Any] = {"register": True, "repeatable": False, "scaled_by": ()}


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype


def _call(result: Result, dtype: torch.dtype, scales: Tensor, *arguments: Tensor) -> Call[Result]:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return Call(result, unsupported=f"its kernels take floats of 16 and 32 bits, not {dtype}")
    rows, blocks = scales.shape
    return Call(result, Spec(dtype), arguments, lambda tuning, gpu: rows * -(-blocks // _THREADS))


@kernel(
    "nvfp4_quantize",
    "nvfp4/conversion.cuh",
    "nvfp4::Quantize",
    reference=reference.quantize,
    example=cases.quantize_example,
    **_SHARED,
)
def quantize(weight: Tensor, global_scale: Tensor) -> Call[tuple[Tensor, Tensor]]:
    """The codes, and the bytes of the scales."""
    params.check_weight(weight)
    params.check_global_scale(global_scale, "weight", weight)
    rows, depth = weight.shape
    codes, scales = (
        weight.new_empty((rows, depth // n), dtype=torch.uint8) for n in (2, reference.BLOCK)
    )
    return _call((codes, scales), weight.dtype, scales, weight, global_scale.view(1), codes, scales)


@kernel(
    "nvfp4_dequantize",
    "nvfp4/conversion.cuh",
    "nvfp4::Dequantize",
    reference=reference.dequantize,
    example=cases.dequantize_example,
    **_SHARED,
)
def dequantize(
    codes: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype
) -> Call[Tensor]:
    params.check_quantized(codes, scales, global_scale)
    if not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point one, not {dtype}")
    weight = codes.new_empty((codes.shape[0], 2 * codes.shape[1]), dtype=dtype)
    return _call(weight, dtype, scales, codes, scales, global_scale.view(1), weight)
