"""From the gradient of a traced epilogue's values to those of the sums and the captured tensors."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.jit.program import VOID, CppType
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.matmul import derivatives, reference
from torch_vidrial.ops.matmul.derivatives import TILE_COLS, TILE_ROWS, Sum
from torch_vidrial.ops.matmul.kernels import cases, planning
from torch_vidrial.ops.matmul.params import EpilogueGradientParams, sums_dtype
from torch_vidrial.tracing import printer
from torch_vidrial.tuning.space import unrecorded

_TILES_A_BLOCK = 4


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    aligned: bool
    has_sums: bool
    has_d_sums: bool
    function: CppType = unrecorded(VOID)
    tile_rows: int = TILE_ROWS
    tile_cols: int = TILE_COLS


def new_results(p: EpilogueGradientParams) -> list[Tensor]:
    """The sums' gradient if the graph has a derivative, and then the terms of each partial."""
    (*batch, rows, cols), wide = p.d_out.shape, sums_dtype(p.d_out)
    shapes = {
        Sum.NONE: (rows, cols),
        Sum.ROWS: (-(-rows // TILE_ROWS), cols),
        Sum.COLS: (rows, -(-cols // TILE_COLS)),
    }
    sums = derivatives.of(p.function).summed.values()
    terms = [p.d_out.new_empty((*batch, *shapes[by]), dtype=wide) for by in sums]
    return (
        terms if p.traced.graph.derivative is None else [p.d_out.new_empty(p.d_out.shape), *terms]
    )


def _summed(printed: printer.Printer) -> str:
    summed = derivatives.of(printed.graph.text()).summed.values()
    listed = "".join(f"i == {i} ? {by:d} : " for i, by in enumerate(summed))
    return f"  static constexpr VIDRIAL_FN int summed(int i) {{ return {listed}0; }}\n"


def _example(
    device: str, m: int = 4096, n: int = 4096, dtype: torch.dtype = torch.bfloat16
) -> tuple[Any, ...]:
    d_out, sums = torch.randn(2, m, n, device=device, dtype=dtype)
    return (EpilogueGradientParams(d_out, sums, None, None, *cases.bias_and_gelu(d_out, n)),)


@kernel(
    "_epilogue_gradients",
    "matmul/epilogue_gradients.cuh",
    "matmul::EpilogueGradients",
    listed_as="matmul_epilogue_gradients",
    reference=reference.epilogue_gradients,
    example=_example,
)
def of_sums(p: EpilogueGradientParams) -> Call[list[Tensor]]:
    (*batch, rows, cols), results = p.d_out.shape, new_results(p)
    count, has_d_sums = math.prod(batch), p.traced.graph.derivative is not None
    if call := planning.without_launch(results, p.d_out, count, rows, cols, 1, takes_float32=True):
        return call
    function = printer.struct(p.traced, _summed, precise=p.d_out.dtype == torch.float32)
    spec = Spec(p.d_out.dtype, cols % 8 == 0, p.sums is not None, has_d_sums, function)
    matrices = p.d_out, p.sums, results[0] if has_d_sums else None
    arguments = (
        *(x if x is None else planning.as_stored(x, False) for x in matrices),
        *planning.sizes_of_batch(p.m, p.n),
        *printer.arguments(p.traced),
        p.matrix_rows or rows,
        *(planning.as_stored(x, False) for x in results[has_d_sums:]),
    )
    tiles = count * -(-rows // TILE_ROWS) * -(-cols // TILE_COLS)
    return Call(results, spec, arguments, lambda tuning, gpu: -(-tiles // _TILES_A_BLOCK))
