"""The implicit GEMM of the forward and of the input's gradient: from params to arguments."""

import math
from typing import Any

import torch.nn.functional as F

from torch_vidrial.jit.call import Call, tensors_in
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.conv import layouts, params, reference
from torch_vidrial.ops.conv.kernels import cases, configs, planning
from torch_vidrial.ops.conv.kernels.planning import PIECE
from torch_vidrial.ops.conv.params import FusedParams, Params
from torch_vidrial.ops.matmul import params as matmul_params
from torch_vidrial.ops.matmul.kernels import fused

_MOST_COLS_WITH_A_HALO = 192


def _reference(p: Params | FusedParams, result: Any = None) -> Any:
    ends = list(zip(p.padding, p.end_padding, strict=True))
    input = F.pad(p.input, [max(n, 0) for pair in ends[::-1] for n in pair])
    input = F.pad(input, [min(n, 0) for pair in ends[::-1] for n in pair])
    none = [0] * len(ends)
    return reference.forward(p._replace(input=input, padding=none, end_padding=none))


def _halo(p: Params | FusedParams) -> int:
    """Narrow tiles would otherwise wait for their loads. Many channels go with small images, whose
    short lines would waste more than a halo gains, but those of a video are long."""
    pays = p.weight.shape[0] // p.groups <= _MOST_COLS_WITH_A_HALO or len(p.stride) == 3
    shifts = p.weight.shape[-1] == 3 and p.stride[-1] == p.dilation[-1] == 1
    return 2 if pays and shifts and planning.tma_reaches(p, 2) else 0


def _epilogue(
    p: Params | FusedParams, outputs: list[tuple[Any, ...]], narrow: bool
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    if isinstance(p, Params):
        return {}, outputs[0]
    operands = p.input, p.weight, None, None, None
    own: Any = *p.traced, params.output_pixels(p), p.for_backward
    return fused.epilogue(matmul_params.FusedParams(*operands, *own), outputs, narrow=narrow)


@kernel(
    "conv",
    "conv/conv.cuh",
    "conv::Convolution",
    **configs.OPTIONS,
    reference=_reference,
    example=example_of(cases.example),
    cases=cases.CASES,
    peers={"cuDNN": lambda p, result: reference.forward(p)},
)
def convolution(p: Params | FusedParams, result: Any = None) -> Call[Any]:
    """The input and the weight are packed. A padding may be negative, and a result any view."""
    result = layouts.new_output(p) if result is None else result
    (filters, channels, *window), groups = p.weight.shape, p.groups
    cols, taps = filters // groups, math.prod(window)
    # A step must not reach into the next group, whose NaNs no weight of zero would hide.
    im2col = channels > 16 and (groups == 1 or channels % 32 == 0) and planning.tma_reaches(p)
    halo = _halo(p) if im2col else 0
    windows = planning.windows(p, halo)
    rows = p.input.shape[0] * math.prod(windows)
    sizes = {"groups": groups, "rows": rows, "cols": cols, "depth": taps * channels}

    pixels, first = planning.fast_divmod(*windows), tensors_in(result)[0]
    outputs = [(planning.as_ndhwc(x), *pixels, cols) for x in tensors_in(result)]
    aligned = cols % PIECE == 0 and first.stride(1) == 1 != first.stride(-1)
    fields, written = _epilogue(p, outputs, narrow=groups > 1 and cols % PIECE != 0)
    half_lines = im2col and (halo > 0 or -(-channels // 32) % 2 == 1)
    spec = configs.Spec(p.input.dtype, im2col, aligned, halo, half_lines, **fields)
    depth, scratch = taps * channels, configs.new_scratch(p.input, sizes)
    arguments = (
        *planning.im2col_arguments(p, channels, halo),
        p.weight.as_strided((groups, cols, depth), (cols * depth, depth, 1)),
        *written,
        p.bias if p.bias is None else p.bias.unflatten(0, (groups, cols)),
        *(groups, rows, cols, taps, channels),
        *scratch,
    )
    return Call(result, spec, arguments, configs.grid_of(sizes, scratch[0] is not None), sizes)
