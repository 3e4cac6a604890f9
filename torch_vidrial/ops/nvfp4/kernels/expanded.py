"""Many rows times NVFP4 weights, which are expanded to 16 bits once, ahead of the plain GEMM."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.jit.program import VOID, CppType
from torch_vidrial.ops import built_in
from torch_vidrial.ops.matmul.kernels import configs, planning
from torch_vidrial.ops.nvfp4 import reference
from torch_vidrial.ops.nvfp4.kernels import arguments, cases, conversion
from torch_vidrial.ops.nvfp4.params import ExpandParams, Product
from torch_vidrial.tracing import printer
from torch_vidrial.tuning.space import unrecorded

# With fewer rows for each expert, or too few sums to fill a GPU, expanding in registers is faster.
LEAST_ROWS, LEAST_SUMS = 1024, 3 << 20
MOST_SCRATCH_BYTES = 256 << 20
_TILE = 256


@dataclass(frozen=True)
class Spec(configs.Spec):
    dual: bool = False
    float_bias: bool = False
    float_output: bool = False
    keeps_products: bool = False
    function: CppType = unrecorded(VOID)


def _valid(spec: Spec, tuning: configs.Tuning, gpu: Target) -> bool:
    whole_halves = tuning.depth <= 64 and tuning.cols % 128 == 0
    fits_dual = whole_halves and 2 * tuning.staged_cols <= tuning.cols
    return (fits_dual or not spec.dual) and configs.valid(spec, tuning, gpu)


def _promising(spec: Spec, tuning: configs.Tuning, gpu: Target) -> bool:
    return tuning.rows == 128 and tuning.cols >= 128 and configs.promising(spec, tuning, gpu)


def _heuristic(spec: Spec, gpu: Target) -> configs.Tuning:
    if not gpu.generation.has_wgmma:
        return configs.heuristic(spec, gpu)
    return configs.Tuning(2, _TILE, 64, 4, 128 * spec.aligned_output)


def if_preferred(p: Product) -> Tensor | None:
    """The op's result, or None if the weights are to be expanded in registers."""
    (rows, depth), lines = p.a.shape, p.lines
    few = rows < LEAST_ROWS * p.experts or rows * lines * len(p.weights) < LEAST_SUMS
    if few or 0 in (p.experts, depth):
        return None
    most_lines = MOST_SCRATCH_BYTES // (2 * depth * p.experts * len(p.weights) * _TILE) * _TILE
    if (
        not most_lines
        or built_in.unsupported_dtype(p.a.dtype)
        or product.device_gap(p.a.get_device())
        or planning.without_launch(None, p.a, 1, rows, 2 * lines, depth)
    ):
        return None
    out, parts = p.new_result(), -(-lines // most_lines)
    if parts == 1:
        _multiply(p, out)
        return out
    p, step = p._replace(a=jit.aligned(p.a)), -(-lines // (parts * _TILE)) * _TILE
    for first in range(0, lines, step):
        own = slice(first, first + step)
        weights = tuple((x[..., own, :], y[..., own, :], scale) for x, y, scale in p.weights)
        bias = None if p.bias is None else p.bias[..., own]
        _multiply(p._replace(weights=weights, bias=bias), out[:, own])
    return out


def _multiply(p: Product, out: Tensor) -> None:
    float16 = p.a.dtype == torch.float16
    product(p, [conversion.expand(ExpandParams(*x[:2], float16)) for x in p.weights], out)


def _reference(p: Product, expanded: list[Tensor], out: Tensor) -> None:
    out.copy_(reference.expanded_product(p, expanded))


@built_in.kernel(
    "_nvfp4_expanded_matmul",
    "nvfp4/expanded_matmul.cuh",
    "nvfp4::ExpandedMatmul",
    tuning=configs.Tuning,
    valid=_valid,
    promising=_promising,
    heuristic=_heuristic,
    revision=configs.REVISION,
    reference=_reference,
    mutates=("out",),
    repeatable=False,
    scaled_by=("a",),
    example=cases.expanded_example,
    peers={},
)
def product(p: Product, expanded: list[Tensor], out: Tensor) -> Call[None]:
    """`out` may be some of a result's columns."""
    (rows, depth), count, cols = p.a.shape, p.experts, p.lines
    aligned = cols % 8 == 0 and out.stride(0) % 8 == 0
    spec = Spec(p.a.dtype, False, False, aligned, False, **arguments.spec_fields(p))
    # To the kernel they are batches. The launcher would copy a misaligned one for each group.
    tensors = [x.expand(count, -1, -1) for x in (jit.aligned(p.a), *expanded, out)]
    passed = (
        *tensors,
        *((out[None], *printer.arguments(p.activation)) if p.activation else ()),
        *(*arguments.global_scales(p), arguments.biases(p)),
        *(() if p.activation else (p.offs,)),
        *(count, rows, cols, depth, *planning.NO_SCRATCH),
    )
    return Call(None, spec, passed, configs.resident_blocks, arguments.sizes(p))
