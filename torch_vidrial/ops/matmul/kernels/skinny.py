"""Products with up to 32 rows or columns, which are as fast as their other operand can be read."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops import built_in
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.kernels import cases, narrow_configs, planning
from torch_vidrial.ops.matmul.kernels.product import new_result
from torch_vidrial.ops.matmul.params import Params

_COLS = (16, 32)
_LEAST_K = 256


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    transposed_a: bool  # whether K is not the contiguous dimension of the long operand
    cols: int  # the lines of the narrow one in a tile
    transposed_b: bool = False


SPACE = narrow_configs.Space(
    stage_bytes=lambda spec, tuning: 2 * (tuning.rows + spec.cols) * tuning.depth,
    deepest=256,
    preferred=[(1, 256, 5), (1, 256, 4), (1, 256, 3), (1, 128, 4)],
)


def if_preferred(p: Params) -> Tensor | None:
    """The op's result, or None if the plain kernel is to give it."""
    (*batch, rows, depth), cols = p.a.shape, p.b.shape[-1]
    preferred = (
        p.a.dtype in built_in.DTYPES
        and torch.sym_min(rows, cols) <= _COLS[-1]
        and depth >= _LEAST_K
        and narrow_configs.can_number_its_steps(
            math.prod(batch), torch.sym_max(rows, cols), 1, depth
        )
        and not skinny.device_gap(p.a.get_device())
    )
    out: Tensor | None = skinny(p) if preferred else None
    return out


@kernel(
    "_skinny_matmul",
    "matmul/matmul.cuh",
    "matmul::Skinny",
    listed_as="matmul_skinny",
    **SPACE.options(),
    reference=reference.product,
    example=example_of(cases.skinny_example),
    cases=cases.SKINNY_CASES,
    peers=cases.PEERS,
)
def skinny(p: Params) -> Call[Tensor]:
    (a, b, m, n, k), out = p, new_result(p)
    long, narrow, written = a, b.mT, out
    if a.shape[-2] < b.shape[-1]:
        long, narrow, written, m, n = narrow, long, out.mT, n, m
    count, (rows, depth), cols = (
        a.shape[0] if a.dim() == 3 else 1,
        long.shape[-2:],
        narrow.shape[-2],
    )
    if call := planning.without_launch(out, a, count, rows, cols, depth):
        return call

    spec = Spec(a.dtype, planning.is_transposed(long), narrow_configs.tile_cols(cols, _COLS))
    arguments = (
        planning.as_stored(long, spec.transposed_a),
        *(planning.as_stored(x, False) for x in (narrow, written)),
        None,
        *planning.sizes_of_batch(m, n, k),
        *(count, rows, cols, depth),
        *narrow_configs.new_scratch(out, torch.sym_min(cols, spec.cols)),
    )
    sizes = {"lines": count * rows, "k": depth}
    return Call(out, spec, arguments, planning.every_multiprocessor, sizes)
