"""torch.ops.vidrial.matmul: from a call's tensors to the kernel's arguments, and its gradients."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target, headers
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.matmul import cases, checks, configs, reference
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel

# Positions and counts of tiles are 32-bit in the kernel.
_LARGEST_SIZE = 1 << 29
_LEAST_K_TO_SPLIT = 512
_MOST_WARPS = 8


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, *sizes = inputs
    wants_a, wants_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, *sizes)


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b, m, n, k = ctx.saved_tensors
    d_a = None if b is None else product(d_out, b.mT, m, k, n)
    d_b = None if a is None else product(a.mT, d_out, k, n, m)
    return d_a, d_b, None, None, None


def _cublas(a: Tensor, b: Tensor, *sizes: Tensor | None) -> Tensor:
    return a @ b


@kernel(
    "vidrial::matmul",
    header=headers.own_dir() / "vidrial/matmul/matmul.cuh",
    struct="vidrial::matmul::Matmul",
    tuning=configs.Tuning,
    valid=configs.valid,
    promising=configs.promising,
    heuristic=configs.heuristic,
    revision=configs.REVISION,
    table=Path(__file__).with_name("table.json"),
    table_spec=configs.table_spec,
    reference=reference.matmul,
    repeatable=lambda spec: True,
    backward=_gradients,
    setup_context=_keep_inputs,
    example=cases.example,
    cases=cases.CASES,
    peers={"cuBLAS, at capacity": _cublas},
)
def product(
    a: Tensor, b: Tensor, m: Tensor | None = None, n: Tensor | None = None, k: Tensor | None = None
) -> Call[Tensor]:
    """Of two matrices, or of two batches of them of one length."""
    checks.check_operands(a, b)
    (*batch, rows, depth), (*b_batch, _, cols) = a.shape, b.shape
    if len(batch) > 1 or batch != b_batch:
        raise ValueError(
            f"the op takes two matrices or two equal batches, not {a.shape} and {b.shape}"
        )
    checks.check_sizes((m, n, k), a, tuple(batch))
    out, count = a.new_empty((*batch, rows, cols)), batch[0] if batch else 1
    if a.dtype not in (torch.bfloat16, torch.float16):
        return Call(out, unsupported=f"its kernels take bfloat16 and float16, not {a.dtype}")
    if a.is_cpu or not isinstance(count + rows + cols + depth, int) or out.numel() == 0:
        return Call(out)
    if depth == 0:
        return Call(out.zero_())
    if max(rows, cols, depth, count * -(-rows // 16) * -(-cols // 32)) > _LARGEST_SIZE:
        return Call(out, unsupported="a size, or the number of tiles, is over 2^29")

    tile = configs.LARGEST_SPLIT_TILE
    tiles = count * -(-rows // tile) * -(-cols // tile)
    split = 2 * tiles <= live_sizes.MOST_BLOCKS and depth >= _LEAST_K_TO_SPLIT
    (a, transposed_a), (b, transposed_b) = _as_stored(a), _as_stored(b.mT)
    arguments = (
        *(x if batch else x[None] for x in (a, b, out)),
        *(_scratch(out, rows, cols) if split else (None, None)),
        *(x if x is None or x.dim() else x[None] for x in (m, n, k)),
        *(count, rows, cols, depth),
    )

    def grid(tuning: configs.Tuning, gpu: Target) -> int:
        if split:
            return min(gpu.multiprocessors, live_sizes.MOST_BLOCKS)
        return min(count * -(-rows // tuning.rows) * -(-cols // tuning.cols), gpu.multiprocessors)

    spec = configs.Spec(a.dtype, transposed_a, transposed_b, cols % 8 == 0, split)
    return Call(out, spec, arguments, grid, {"m": rows, "n": cols, "k": depth, "batch": count})


def _as_stored(lines: Tensor) -> tuple[Tensor, bool]:
    """Of (..., lines, K), the view whose rows are contiguous, and whether it is the transpose."""
    *_, line_stride, k_stride = lines.stride()
    transposed = line_stride == 1 and k_stride != 1
    return lines.mT if transposed else lines, transposed


def _scratch(out: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    blocks, tile = live_sizes.MOST_BLOCKS, configs.LARGEST_SPLIT_TILE
    sums = out.new_empty((blocks, min(rows, tile), min(cols + cols % 2, tile)), dtype=torch.float32)
    return sums, live_sizes.new_counters(out, blocks * _MOST_WARPS)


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
