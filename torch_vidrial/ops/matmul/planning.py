"""What the plans of the GEMM's variations share."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit import Target, headers
from torch_vidrial.ops import live_sizes
from torch_vidrial.tuning.call import Call, Result, tensors_in
from torch_vidrial.tuning.kernel import Kernel

HEADERS = headers.own_dir() / "vidrial/matmul"
DTYPES = torch.bfloat16, torch.float16
NO_SCRATCH = None, None
# Positions and counts of tiles are 32-bit in the kernel.
LARGEST_SIZE = 1 << 29
_MOST_WARPS = 8


def without_launch(
    result: Result, like: Tensor, count: int, rows: int, cols: int, depth: int
) -> Call[Result] | None:
    """The call, unless it is one for the kernel. `like` has the dtype and the device."""
    if like.dtype not in DTYPES:
        return Call(result, unsupported=f"its kernels take bfloat16 and float16, not {like.dtype}")
    if jit.on_host(like) or not isinstance(count + rows + cols + depth, int):
        return Call(result)
    if count * rows * cols * depth == 0:
        for tensor in tensors_in(result):
            tensor.zero_()
        return Call(result)
    if max(rows, cols, depth, count * -(-rows // 16) * -(-cols // 32)) > LARGEST_SIZE:
        return Call(result, unsupported="a size, or the number of tiles, is over 2^29")
    return None


def is_transposed(lines: Tensor) -> bool:
    """Of (..., lines, K), whether the lines are the contiguous dimension."""
    *_, line_stride, k_stride = lines.stride()
    return bool(line_stride == 1 and k_stride != 1)


def as_stored(lines: Tensor, transposed: bool) -> Tensor:
    """With a batch. The launcher copies a tensor whose rows are then not contiguous."""
    stored = lines.mT if transposed else lines
    return stored if stored.dim() == 3 else stored[None]


def sizes_of_batch(*sizes: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(x if x is None or x.dim() else x[None] for x in sizes)


def new_scratch(like: Tensor, slots_a_block: int, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    """For split tiles with up to these live rows and columns."""
    blocks = live_sizes.MOST_BLOCKS
    slots = like.new_empty((slots_a_block * blocks, rows, cols + cols % 2), dtype=torch.float32)
    return slots, live_sizes.new_counters(like, blocks * _MOST_WARPS)


def every_multiprocessor(tuning: Any, gpu: Target) -> int:
    return min(gpu.multiprocessors, live_sizes.MOST_BLOCKS)


def a_block_a_tile(count: int, rows: int, cols: int) -> Callable[[Any, Target], int]:
    def grid(tuning: Any, gpu: Target) -> int:
        return min(count * -(-rows // tuning.rows) * -(-cols // tuning.cols), gpu.multiprocessors)

    return grid


def gradient_like(
    transposed: bool, multiply: Callable[..., Tensor], x: Tensor, y: Tensor
) -> Tensor:
    """multiply(x, y), in the order of the weight whose gradient it is. Autograd would copy it."""
    return multiply(y.mT, x.mT).mT if transposed else multiply(x, y)


def map_in_a_loop(kernel: Kernel) -> None:
    """Under torch.vmap, the op then runs once for each index."""

    def mapped(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Any, Any]:
        columns = (
            itertools.repeat(x, info.batch_size) if dim is None else x.unbind(dim)
            for x, dim in zip(inputs, dims, strict=True)
        )
        results = [kernel(*row) for row in zip(*columns, strict=True)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return [torch.stack(each) for each in zip(*results, strict=True)], 0

    torch.library.register_vmap(kernel.op, mapped)
