"""Products with up to 32 rows or columns, which are as fast as their other operand can be read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_vidrial.ops.matmul import cases, checks, narrow_configs, planning, reference
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel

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


def if_it_serves(a: Tensor, b: Tensor, *sizes: Tensor | None) -> Tensor | None:
    if min(a.dim(), b.dim()) < 2 or a.dtype not in planning.DTYPES:
        return None
    (narrow, long), depth = sorted((a.shape[-2], b.shape[-1])), a.shape[-1]
    serves = (
        narrow <= _COLS[-1]
        and depth >= _LEAST_K
        and narrow_configs.can_number_its_steps(a.shape[:-2].numel(), long, 1, depth)
        and not skinny.device_gap(a.get_device())
    )
    out: Tensor | None = skinny(a, b, *sizes) if serves else None
    return out


@kernel(
    "vidrial::_skinny_matmul",
    header=planning.HEADERS / "matmul.cuh",
    struct="vidrial::matmul::Skinny",
    **SPACE.options(),
    reference=reference.matmul,
    repeatable=lambda spec: True,
    example=cases.skinny_example,
    cases=cases.SKINNY_CASES,
    peers=cases.PEERS,
)
def skinny(
    a: Tensor, b: Tensor, m: Tensor | None = None, n: Tensor | None = None, k: Tensor | None = None
) -> Call[Tensor]:
    """The matmul op, for the calls that `if_it_serves` hands over."""
    out = checks.new_product(a, b, m, n, k)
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
        *narrow_configs.new_scratch(out, min(cols, spec.cols)),
    )
    sizes = {"lines": count * rows, "k": depth}
    return Call(out, spec, arguments, planning.every_multiprocessor, sizes)
