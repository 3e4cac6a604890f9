"""The plain GEMM: from a call's params to its arguments."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call, tensors_in
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.kernels import cases, fused, planning, product_configs
from torch_vidrial.ops.matmul.params import FusedParams, Params
from torch_vidrial.runtime import fallback

_LEAST_K_TO_SPLIT = 512
_MOST_TILES_TO_SPLIT = 72  # of 128 x 128, on any GPU, so that `precompile` can tell a call's Spec


def new_result(p: Params | FusedParams) -> Any:
    """With an epilogue it is a list: the output, and the sums if they are kept."""
    shape = *p.a.shape[:-1], p.b.shape[-1]
    if isinstance(p, Params):
        return p.a.new_empty(shape)
    return [p.a.new_empty(shape) for _ in range(1 + p.keeps_sums)]


def _new_scratch(like: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    """Partial sums are stored 16 x 32 at a time."""
    whole = -(-rows // 16) * 16, -(-cols // 32) * 32
    tile = map(torch.sym_min, whole, product_configs.LARGEST_SPLIT_TILE)
    return planning.new_scratch(like, 1, *tile)


@kernel(
    "matmul",
    "matmul/matmul.cuh",
    "matmul::Matmul",
    **product_configs.OPTIONS,
    reference=reference.product,
    example=example_of(cases.example),
    cases=cases.CASES,
    peers=cases.PEERS,
)
def product(p: Params | FusedParams) -> Call[Any]:
    (a, b, m, n, k), result = p[:5], new_result(p)
    count, (rows, depth), cols = a.shape[0] if a.dim() == 3 else 1, a.shape[-2:], b.shape[-1]
    if call := planning.without_launch(result, a, count, rows, cols, depth, takes_float32=True):
        if isinstance(p, FusedParams) and depth == 0 and not call.unsupported:
            fallback.filled("vidrial::matmul", result, reference.product(p))  # a function of zeros
        return call

    tiles = count * -(-rows // 128) * -(-cols // 128)
    split = tiles <= _MOST_TILES_TO_SPLIT and depth >= _LEAST_K_TO_SPLIT
    orders = planning.is_transposed(a), planning.is_transposed(b.mT)
    fields, written = fused.epilogue(
        p, [(planning.as_stored(x, False),) for x in tensors_in(result)]
    )
    spec = product_configs.Spec(
        a.dtype, *orders, cols % 8 == 0, split, planning.uses_tf32(a), **fields
    )
    arguments = (
        *map(planning.as_stored, (a, b.mT), orders),
        *written,
        *planning.sizes_of_batch(m, n, k),
        *(count, rows, cols, depth),
        *(_new_scratch(a, rows, cols) if split else planning.NO_SCRATCH),
    )

    def grid(tuning: product_configs.Tuning, gpu: Target) -> int:
        if tuning.cluster_parts > 1:  # which is not persistent
            return tuning.cluster_parts * planning.count_tiles(tuning, count, rows, cols)
        if product_configs.uses_workspace(spec, tuning):
            return gpu.multiprocessors
        return planning.a_block_a_tile(count, rows, cols)(tuning, gpu)

    return Call(result, spec, arguments, grid, {"m": rows, "n": cols, "k": depth, "batch": count})
