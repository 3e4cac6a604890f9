"""The kernels of the weight's and the bias's gradients."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.conv import layouts, params, reference
from torch_vidrial.ops.conv.kernels import cases, configs, pack, planning
from torch_vidrial.ops.conv.params import GradientParams

_BIAS_ROWS_A_BLOCK, _BIAS_BLOCKS_AN_SM = 256, 4


@functools.wraps(cases.example)
def _example(*args: Any, **case: Any) -> tuple[GradientParams]:
    return (cases.of_gradients(cases.example(*args, **case)),)


def _reference(name: str, p: GradientParams) -> Tensor:
    d_out = pack.unpadded(p.d_out, p.groups, p.weight.shape[0] // p.groups)
    if name == "bias":
        return d_out.sum([0, *range(2, d_out.dim())])
    input = pack.unpadded(p.input, p.groups, p.weight.shape[1])
    only = p._replace(d_out=d_out, input=input, of_input=False, of_weight=True, of_bias=False)
    return reference.gradients(only)[0]


@kernel(
    "_conv_weight_gradient",
    "conv/conv.cuh",
    "conv::WeightGradient",
    **configs.OPTIONS,
    reference=functools.partial(_reference, "weight"),
    example=_example,
    cases=cases.CASES,
    peers={"cuDNN": functools.partial(_reference, "weight")},
)
def of_weight(p: GradientParams) -> Call[Tensor]:
    """The input and d_out are packed."""
    result, (filters, channels, *window) = layouts.new_gradient(p, "weight"), p.weight.shape
    cols, taps, pixels = filters // p.groups, math.prod(window), params.output_pixels(p)
    im2col = channels > 16 and planning.tma_reaches(p)
    tap_cols = planning.round_up(channels, 64 if im2col else planning.PIECE)
    sizes = {"groups": p.groups, "rows": taps * tap_cols, "cols": cols, "depth": pixels}

    # As an image with a line for each tap, a pixel for each input channel, and the filters within.
    strides = 0, 0, result.stride(-1), result.stride(1), result.stride(0)
    scratch = configs.new_scratch(result, sizes)
    arguments = (
        *planning.im2col_arguments(p, tap_cols),
        planning.by_group(p.d_out, p.groups),
        result.as_strided((1, 1, taps, channels, filters), strides),
        *(*planning.fast_divmod(tap_cols, taps, 1), cols),
        *(p.groups, sizes["rows"], cols, 1, pixels),
        *scratch,
    )
    spec = configs.Spec(result.dtype, im2col, of_weight=True)
    return Call(result, spec, arguments, configs.grid_of(sizes, scratch[0] is not None), sizes)


@dataclass(frozen=True)
class BiasSpec:
    dtype: torch.dtype
    block_cols: int = 64


@kernel(
    "_conv_bias_gradient",
    "conv/bias_gradient.cuh",
    "conv::BiasGradient",
    reference=functools.partial(_reference, "bias"),
    example=_example,
)
def of_bias(p: GradientParams) -> Call[Tensor]:
    """d_out is packed."""
    result, spec = layouts.new_gradient(p, "bias"), BiasSpec(p.d_out.dtype)
    d_out, cols = planning.by_group(p.d_out, p.groups), result.shape[0] // p.groups
    bands = p.groups * -(-cols // spec.block_cols)
    most = torch.sym_max(_BIAS_BLOCKS_AN_SM * live_sizes.multiprocessors(result) // bands, 1)
    parts = torch.sym_min(-(-d_out.shape[1] // _BIAS_ROWS_A_BLOCK), most)
    arguments = (
        d_out,
        result.as_strided((p.groups, cols), (cols, 1)),
        result.new_empty((bands, parts, spec.block_cols), dtype=torch.float32),
        live_sizes.new_counters(result, bands),
    )
    return Call(result, spec, arguments, lambda tuning, gpu: bands * parts)
