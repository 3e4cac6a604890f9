"""What the plans of the GEMM's variations share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import settings
from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call, Result, tensors_in
from torch_vidrial.ops import built_in, live_sizes
from torch_vidrial.ops.matmul.kernels import configs

NO_SCRATCH = None, None
_MOST_WARPS = 8


def without_launch(
    result: Result,
    like: Tensor,
    count: int,
    rows: int,
    cols: int,
    depth: int,
    *,
    takes_float32: bool = False,
) -> Call[Result] | None:
    """The call, unless it is one for the kernel. `like` has the dtype."""
    if reason := built_in.unsupported_dtype(like.dtype, takes_float32):
        return Call(result, unsupported=reason)
    if 0 in (count, rows, cols, depth):
        for tensor in tensors_in(result):
            tensor.zero_()
        return Call(result)
    tiles = count * -(-rows // 16) * -(-cols // 32)
    if any(n > built_in.LARGEST_COUNT for n in (rows, cols, depth, tiles)):
        return Call(result, unsupported="a size, or the number of tiles, is over 2^29")
    return None


def uses_tf32(like: Tensor) -> bool:
    """Whether one TF32 product takes the place of three."""
    return like.dtype == torch.float32 and settings.allows_tf32()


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
    blocks = live_sizes.multiprocessors(like)
    slots = like.new_empty((slots_a_block * blocks, rows, cols + cols % 2), dtype=torch.float32)
    return slots, live_sizes.new_counters(like, blocks * _MOST_WARPS)


def every_multiprocessor(tuning: Any, gpu: Target) -> int:
    return gpu.multiprocessors


def count_tiles(tuning: configs.Tuning, count: int, rows: int, cols: int) -> int:
    return count * -(-rows // tuning.rows) * -(-cols // tuning.cols)


def a_block_a_tile(count: int, rows: int, cols: int) -> Callable[[Any, Target], int]:
    def grid(tuning: Any, gpu: Target) -> int:
        tiles = count_tiles(tuning, count, rows, cols)
        return torch.sym_min(tiles, configs.resident_blocks(tuning, gpu))

    return grid
