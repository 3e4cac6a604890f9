"""Products with up to 16 rows or columns, which are as fast as their other operand can be read."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_vidrial.ops.matmul import cases, checks, narrow_configs, planning, reference
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel

_COLS = 16
_LEAST_K = 256


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    transposed_a: bool  # whether K is not the contiguous dimension of the long operand
    transposed_b: bool = False
    cols: int = _COLS


SPACE = narrow_configs.Space(lambda spec, t: 2 * (t.rows + spec.cols) * t.depth, (64, 128, 256))


def if_it_serves(a: Tensor, b: Tensor, *sizes: Tensor | None) -> Tensor | None:
    if a.dim() < 2 or b.dim() < 2 or a.dtype not in (torch.bfloat16, torch.float16):
        return None
    narrow, long = sorted((a.shape[-2], b.shape[-1]))
    # The kernel numbers every step of every tile, in 32 bits.
    steps = a.shape[:-2].numel() * -(-long // 64) * -(-a.shape[-1] // 64)
    if narrow > _COLS or a.shape[-1] < _LEAST_K or steps > planning.LARGEST_SIZE:
        return None
    out: Tensor | None = None if skinny.device_gap(a.get_device()) else skinny(a, b, *sizes)
    return out


@kernel(
    "vidrial::_skinny_matmul",
    header=planning.HEADERS / "matmul.cuh",
    struct="vidrial::matmul::Skinny",
    tuning=narrow_configs.Tuning,
    valid=SPACE.valid,
    promising=SPACE.promising,
    heuristic=SPACE.heuristic,
    revision=narrow_configs.REVISION,
    table=planning.TABLE,
    table_spec=lambda spec: replace(spec, dtype=torch.bfloat16),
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

    spec = Spec(a.dtype, planning.is_transposed(long))
    arguments = (
        planning.as_stored(long, spec.transposed_a),
        *(planning.as_stored(x, False) for x in (narrow, written)),
        None,
        *planning.sizes_of_batch(m, n, k),
        *(count, rows, cols, depth),
        *planning.new_scratch(out, 2, narrow_configs.most_rows(_COLS), min(cols, _COLS)),
    )
    sizes = {"lines": count * rows, "k": depth}
    return Call(out, spec, arguments, planning.every_multiprocessor, sizes)
