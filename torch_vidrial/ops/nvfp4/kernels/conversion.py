"""The ops of csrc/vidrial/nvfp4/conversion.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call, Result
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.nvfp4 import params, reference
from torch_vidrial.ops.nvfp4.kernels import cases

_QUANTIZED_ROWS, _DEQUANTIZED_ROWS, _BLOCKS = 8, 32, 16  # of one thread block
_SHARED: dict[str, Any] = {"register": True, "repeatable": False, "scaled_by": ()}


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype


def _call(result: Result, dtype: torch.dtype, tile_rows: int, *arguments: Any) -> Call[Result]:
    """Of the arguments, the first is the input."""
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return Call(result, unsupported=f"its kernels take floats of 16 and 32 bits, not {dtype}")
    if (source := arguments[0]).dim() > 3:
        raise ValueError(f"the op takes a matrix or a batch of them, not {tuple(source.shape)}")
    count, (rows, cols) = source.shape[0] if source.dim() == 3 else 1, source.shape[-2:]
    blocks = cols // (params.BLOCK // 2 if source.dtype == torch.uint8 else params.BLOCK)
    grid = count * -(-rows // tile_rows) * -(-blocks // _BLOCKS)
    batched = tuple(
        x if x is None else x.expand(count) if x.dim() < 2 else x.expand(count, -1, -1)
        for x in arguments
    )
    return Call(result, Spec(dtype), batched, lambda tuning, gpu: grid)


def new_values(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], 2 * codes.shape[-1]), dtype=dtype)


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
    *rows, depth = weight.shape
    codes, scales = (
        weight.new_empty((*rows, depth // n), dtype=torch.uint8) for n in (2, params.BLOCK)
    )
    tensors = weight, global_scale, codes, scales
    return _call((codes, scales), weight.dtype, _QUANTIZED_ROWS, *tensors)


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
    weight = new_values(codes, dtype)
    return _call(weight, dtype, _DEQUANTIZED_ROWS, codes, scales, global_scale, weight)


@kernel(
    "_nvfp4_expand",
    "nvfp4/conversion.cuh",
    "nvfp4::Dequantize",
    reference=reference.expand,
    example=example_of(cases.expand_example),
)
def expand(p: params.ExpandParams) -> Call[Tensor]:
    """Each code times its block's scale, exactly."""
    values = new_values(p.codes, p.dtype)
    return _call(values, p.dtype, _DEQUANTIZED_ROWS, p.codes, p.scales, None, values)
