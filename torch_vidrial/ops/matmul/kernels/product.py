"""The plain GEMM: from a call's params to its arguments."""

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.kernels import cases, configs, planning
from torch_vidrial.ops.matmul.params import Params

_LEAST_K_TO_SPLIT = 512
_MOST_TILES_TO_SPLIT = 72  # on any GPU, so that `precompile` can tell a call's Spec


def new_result(p: Params) -> Tensor:
    return p.a.new_empty((*p.a.shape[:-1], p.b.shape[-1]))


@kernel(
    "matmul",
    "matmul/matmul.cuh",
    "matmul::Matmul",
    **configs.OPTIONS,
    table_spec=configs.table_spec,
    reference=reference.product,
    example=example_of(cases.example),
    cases=cases.CASES,
    peers=cases.PEERS,
)
def product(p: Params) -> Call[Tensor]:
    (a, b, m, n, k), out = p, new_result(p)
    count, (rows, depth), cols = a.shape[0] if a.dim() == 3 else 1, a.shape[-2:], b.shape[-1]
    if call := planning.without_launch(out, a, count, rows, cols, depth):
        return call

    tile = configs.LARGEST_SPLIT_TILE
    tiles = count * -(-rows // tile) * -(-cols // tile)
    split = tiles <= _MOST_TILES_TO_SPLIT and depth >= _LEAST_K_TO_SPLIT
    orders = planning.is_transposed(a), planning.is_transposed(b.mT)
    arguments = (
        *map(planning.as_stored, (a, b.mT, out), (*orders, False)),
        *planning.sizes_of_batch(m, n, k),
        *(count, rows, cols, depth),
        *(
            planning.new_scratch(out, 1, torch.sym_min(rows, tile), torch.sym_min(cols, tile))
            if split
            else planning.NO_SCRATCH
        ),
    )
    grid = planning.every_multiprocessor if split else planning.a_block_a_tile(count, rows, cols)
    spec = configs.Spec(a.dtype, *orders, cols % 8 == 0, split)
    return Call(out, spec, arguments, grid, {"m": rows, "n": cols, "k": depth, "batch": count})
