"""Products with up to 32 rows or columns, which are as fast as their other operand can be read."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call, tensors_in
from torch_vidrial.ops.built_in import example_of, kernel, unsupported_dtype
from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.kernels import cases, fused, narrow_configs, planning
from torch_vidrial.ops.matmul.kernels.narrow_configs import Tuning
from torch_vidrial.ops.matmul.kernels.product import new_result
from torch_vidrial.ops.matmul.params import FusedParams, Params
from torch_vidrial.tuning.space import is_largest

_COLS = (16, 32)
_LEAST_K = 256
# The fastest first, as measured on cold weights.
_PREFERRED = [(1, 256, 5), (1, 256, 4), (1, 256, 3), (1, 128, 4)]
# One warpgroup cannot split float32 as fast as it arrives.
_PREFERRED_FOR_FLOAT32 = [(2, 128, 3), (2, 128, 2), (1, 128, 2)]


@dataclass(frozen=True)
class Spec(fused.Spec):
    dtype: torch.dtype
    transposed_a: bool  # whether K is not the contiguous dimension of the long operand
    cols: int  # the lines of the narrow one in a tile
    transposed_b: bool = False
    tf32: bool = False


def shared_bytes(spec: Spec, tuning: Tuning) -> int:
    return tuning.stages * spec.dtype.itemsize * (tuning.rows + spec.cols) * tuning.depth + 1024


def _valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return tuning.depth <= 256 and shared_bytes(spec, tuning) <= gpu.shared_bytes


def _promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return is_largest(tuning, "stages", lambda other: _valid(spec, other, gpu))


def _heuristic(spec: Spec, gpu: Target) -> Tuning:
    preferred = _PREFERRED_FOR_FLOAT32 if spec.dtype == torch.float32 else _PREFERRED
    return next(t for fields in preferred if _valid(spec, t := Tuning(*fields), gpu))


def if_preferred(p: Params | FusedParams) -> Any:
    """The op's result, or None if the plain kernel is to give it."""
    (*batch, rows, depth), cols = p.a.shape, p.b.shape[-1]
    preferred = (
        not unsupported_dtype(p.a.dtype, takes_float32=True)
        and torch.sym_min(rows, cols) <= _COLS[-1]
        and depth >= _LEAST_K
        and narrow_configs.can_number_its_steps(
            math.prod(batch), torch.sym_max(rows, cols), 1, depth
        )
        and not skinny.device_gap(p.a.get_device())
    )
    return skinny(p) if preferred else None


@kernel(
    "_skinny_matmul",
    "matmul/matmul.cuh",
    "matmul::Skinny",
    listed_as="matmul_skinny",
    tuning=Tuning,
    valid=_valid,
    promising=_promising,
    heuristic=_heuristic,
    revision=1,
    reference=reference.product,
    example=example_of(cases.skinny_example),
    cases=cases.SKINNY_CASES,
    peers=cases.PEERS,
)
def skinny(p: Params | FusedParams) -> Call[Any]:
    (a, b, m, n, k), result = p[:5], new_result(p)
    long, narrow = a, b.mT
    if transposed := bool(a.shape[-2] < b.shape[-1]):
        long, narrow, m, n = narrow, long, n, m
    count, (rows, depth), cols = (
        a.shape[0] if a.dim() == 3 else 1,
        long.shape[-2:],
        narrow.shape[-2],
    )
    if call := planning.without_launch(result, a, count, rows, cols, depth, takes_float32=True):
        return call

    outputs = [(planning.as_stored(x, transposed),) for x in tensors_in(result)]
    fields, written = fused.epilogue(p, outputs, narrow=True, transposed=transposed)
    spec = Spec(
        a.dtype,
        planning.is_transposed(long),
        narrow_configs.tile_cols(cols, _COLS),
        tf32=planning.uses_tf32(a),
        **fields,
    )
    arguments = (
        planning.as_stored(long, spec.transposed_a),
        planning.as_stored(narrow, False),
        *written,
        *planning.sizes_of_batch(m, n, k),
        *(count, rows, cols, depth),
        *narrow_configs.new_scratch(a, torch.sym_min(cols, spec.cols)),
    )
    sizes = {"lines": count * rows, "k": depth}
    return Call(result, spec, arguments, planning.every_multiprocessor, sizes)
