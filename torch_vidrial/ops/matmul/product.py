"""torch.ops.vidrial.matmul: from a call's tensors to the kernel's arguments, and its gradients."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.matmul import cases, checks, configs, planning, reference, skinny
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel

_LEAST_K_TO_SPLIT = 512


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, *sizes = inputs
    wants_a, wants_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, *sizes)


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b, m, n, k = ctx.saved_tensors
    d_a = None if b is None else product(d_out, b.mT, m, k, n)
    d_b = None if a is None else product(a.mT, d_out, k, n, m)
    return d_a, d_b, None, None, None


@kernel(
    "vidrial::matmul",
    header=planning.HEADERS / "matmul.cuh",
    struct="vidrial::matmul::Matmul",
    **configs.OPTIONS,
    table_spec=configs.table_spec,
    reference=reference.matmul,
    instead=skinny.if_it_serves,
    repeatable=lambda spec: True,
    backward=_gradients,
    setup_context=_keep_inputs,
    example=cases.example,
    cases=cases.CASES,
    peers=cases.PEERS,
)
def product(
    a: Tensor, b: Tensor, m: Tensor | None = None, n: Tensor | None = None, k: Tensor | None = None
) -> Call[Tensor]:
    """Of two matrices, or of two batches of them of one length."""
    out = checks.new_product(a, b, m, n, k)
    count, (rows, depth), cols = a.shape[0] if a.dim() == 3 else 1, a.shape[-2:], b.shape[-1]
    if call := planning.without_launch(out, a, count, rows, cols, depth):
        return call

    tile = configs.LARGEST_SPLIT_TILE
    tiles = count * -(-rows // tile) * -(-cols // tile)
    split = 2 * tiles <= live_sizes.MOST_BLOCKS and depth >= _LEAST_K_TO_SPLIT
    orders = planning.is_transposed(a), planning.is_transposed(b.mT)
    arguments = (
        *map(planning.as_stored, (a, b.mT, out), (*orders, False)),
        *planning.sizes_of_batch(m, n, k),
        *(count, rows, cols, depth),
        *(
            planning.new_scratch(out, 1, min(rows, tile), min(cols, tile))
            if split
            else planning.NO_SCRATCH
        ),
    )
    grid = planning.every_multiprocessor if split else planning.a_block_a_tile(count, rows, cols)
    spec = configs.Spec(a.dtype, *orders, cols % 8 == 0, split)
    return Call(out, spec, arguments, grid, {"m": rows, "n": cols, "k": depth, "batch": count})


def _mapped(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
    """Under torch.vmap, the mapped dimension joins the batch."""
    leading: list[Any] = [
        x if x is None else x[None] if dim is None else x.movedim(dim, 0)
        for x, dim in zip(inputs, dims, strict=True)
    ]
    batch = (info.batch_size, *leading[0].shape[1:-2])
    a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in leading[:2])
    sizes = (
        x if x is None else x.view(*x.shape, *[1] * (len(batch) - x.dim())).expand(batch).flatten()
        for x in leading[2:]
    )
    return product(a, b, *sizes).unflatten(0, batch), 0


torch.library.register_vmap(product.op, _mapped)
