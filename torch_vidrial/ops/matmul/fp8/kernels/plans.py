"""The FP8 GEMMs: from a call's params to their arguments."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops import built_in
from torch_vidrial.ops.matmul.fp8 import reference
from torch_vidrial.ops.matmul.fp8.kernels import cases, configs
from torch_vidrial.ops.matmul.fp8.params import DualParams, GroupedParams, Params, result_dtype
from torch_vidrial.ops.matmul.fp8.scales import BLOCK, Scaled
from torch_vidrial.ops.matmul.kernels import fused, narrow_configs, planning
from torch_vidrial.ops.matmul.kernels import grouped as unscaled_grouped
from torch_vidrial.tracing import printer

_LEAST_SKINNY_K = 512


def new_result(p: Params | DualParams) -> Tensor:
    return p.a.new_empty((*p.a.shape[:-1], p[1].shape[-1]), dtype=result_dtype(p))


def new_grouped_result(p: GroupedParams) -> Tensor:
    return unscaled_grouped.new_result(p.unscaled, result_dtype(p))


def _arguments(count: int, *operands: Scaled) -> list[Tensor]:
    """Each operand, K-major, and its scale, as batches of `count`."""
    found = []
    for x in operands:
        shape, strides = x.grid()
        blocks_of_lines = shape[-2] if x.block_lines() == BLOCK else x.lines.shape[-2]
        scale = x.scale.as_strided((count, blocks_of_lines, shape[-1]), (0, *strides)[-3:])
        found += [jit.aligned(x.lines).expand(count, -1, -1), scale]
    return found


def _kinds_of_scales(a: Scaled, *weights: Scaled) -> tuple[int, int, bool]:
    """As fields of a Spec."""
    one_each = all(size == 1 for x in weights for size in x.grid()[0][-2:])
    return a.block_lines(), weights[0].block_lines(), one_each


def _short_rows(rows: int) -> int:
    """In steps of 16, for each has its kernels."""
    return next((most for most in range(16, 192, 16) if rows <= most), 0)


def _without_launch(result: Tensor, *sizes: int) -> Call[Tensor] | None:
    return planning.without_launch(result, result, *sizes, takes_float32=True)


def _kernel(name: str, listed_as: str, struct: str, example: Any, **options: Any) -> Any:
    options |= configs.OPTIONS | {"example": built_in.example_of(example), "check": cases.check}
    return built_in.kernel(name, "matmul/fp8.cuh", f"matmul::{struct}", listed_as, **options)


@_kernel(
    "_fp8_matmul",
    "matmul_fp8",
    "Fp8Matmul",
    cases.example,
    reference=reference.matmul,
    cases=cases.CASES,
)
def product(p: Params) -> Call[Tensor]:
    (a, b), (m, n), result = p.operands, (p.m, p.n), new_result(p)
    count = p.a.shape[0] if p.a.dim() == 3 else 1
    (rows, depth), cols = p.a.shape[-2:], p.b.shape[-1]
    if call := _without_launch(result, count, rows, cols, depth):
        if p.function and depth == 0:  # a function of zeros
            result.copy_(reference.matmul(p))
        return call

    skinny = bool(
        torch.sym_min(rows, cols) <= configs.SKINNY_COLS
        and depth >= _LEAST_SKINNY_K
        and narrow_configs.can_number_its_steps(count, torch.sym_max(rows, cols), 1, depth)
    )
    if transposed := skinny and bool(rows < cols):
        a, b, m, n, rows, cols = b, a, n, m, cols, rows
    out = planning.as_stored(result, transposed)
    fields, written = fused.epilogue(p.unscaled, [(out,)], narrow=skinny, transposed=transposed)
    fields["transposed_output"] = transposed
    spec = configs.Spec(
        result.dtype,
        *_kinds_of_scales(a, b),
        aligned_output=not skinny and cols % 8 == 0,
        live_k=p.k is not None,
        skinny=skinny,
        short_rows=0 if skinny else _short_rows(rows),
        **fields,
    )
    scratch = narrow_configs.new_scratch(result, -(-cols // 4) * 4) if skinny else (None, None)
    arguments = (
        *_arguments(count, a, b),
        *written,
        *planning.sizes_of_batch(m, n, p.k),
        *(count, rows, cols, depth, *scratch),
    )
    grid = functools.partial(_grid, count, rows, cols)
    return Call(result, spec, arguments, grid, {"m": rows, "n": cols, "k": depth, "batch": count})


def _grid(count: int, rows: int, cols: int, tuning: Any, gpu: Target) -> int:
    tiles = planning.count_tiles(tuning, count, rows, cols)
    if tuning.blocks_per_cluster > 1:  # which is not persistent
        return tuning.blocks_per_cluster * tiles
    return gpu.multiprocessors if tuning.stream_k else torch.sym_min(tiles, gpu.multiprocessors)


@_kernel(
    "_fp8_dual_matmul",
    "matmul_fp8_dual",
    "Fp8Dual",
    cases.dual_example,
    reference=reference.dual_matmul,
    cases=cases.DUAL_CASES,
)
def dual(p: DualParams) -> Call[Tensor]:
    (a, gate, up), result = p.operands, new_result(p)
    (rows, depth), cols = p.a.shape, p.b_gate.shape[1]
    if call := _without_launch(result, 1, rows, 2 * cols, depth):
        return call

    traced = p.unscaled.traced
    spec = configs.Spec(
        result.dtype,
        *_kinds_of_scales(a, gate, up),
        aligned_output=cols % 8 == 0,
        short_rows=_short_rows(rows),
        weights=2,
        function=printer.struct(traced, precise=result.dtype == torch.float32),
    )
    arguments = (
        *_arguments(1, a, gate, up),
        *(result[None], result[None], *printer.arguments(traced)),
        *(1, rows, cols, depth, *planning.NO_SCRATCH),
    )
    grid = functools.partial(_grid, 1, rows, 2 * cols)
    return Call(result, spec, arguments, grid, {"m": rows, "n": 2 * cols, "k": depth, "batch": 1})


@_kernel(
    "_fp8_grouped_matmul",
    "matmul_fp8_grouped",
    "Fp8Grouped",
    cases.grouped_example,
    reference=reference.grouped_matmul,
    cases=cases.GROUPED_CASES,
)
def grouped(p: GroupedParams) -> Call[Tensor]:
    (a, b), bias, result = p.operands, p.bias, new_grouped_result(p)
    count, along_k, out = p.offs.shape[0], p.a.dim() == p.b.dim(), result
    if p.a.dim() == 3:  # groups of columns are the transpose of groups of rows
        a, b, out, bias = b, a, result.mT, None if bias is None else bias.mT
    (rows, depth), cols = a.lines.shape[-2:], b.lines.shape[-2]
    if call := _without_launch(result, count if along_k else min(count, 1), rows, cols, depth):
        if bias is not None and depth == 0:  # there is only the bias
            result.copy_(reference.grouped_matmul(p))
        return call

    spec = configs.Spec(
        result.dtype,
        *_kinds_of_scales(a, b),
        aligned_output=cols % 8 == 0,
        live_k=along_k,
        grouped=True,
        along_k=along_k,
        biased=bias is not None,
        float_bias=bias is not None and bias.dtype != result.dtype,
    )
    written = [out.expand(count, -1, -1)]
    if bias is not None:
        bias = (bias.float() if spec.float_bias else bias).expand(-1, -1, cols)
        written.append((jit.aligned(bias) if spec.aligned_output else bias).expand(count, rows, -1))
    arguments = (
        *_arguments(count, a, b),
        *(*written, p.offs),
        *(count, rows, cols, depth, *planning.NO_SCRATCH),
    )
    each = -(-(depth if along_k else rows) // count)
    sizes = {"m": rows if along_k else each, "n": cols, "k": each if along_k else depth}
    return Call(result, spec, arguments, planning.every_multiprocessor, sizes | {"batch": count})
