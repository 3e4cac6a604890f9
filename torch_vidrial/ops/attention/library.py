"""torch.ops.vidrial.attention: from a call's tensors to the forward kernel's arguments."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target, headers
from torch_vidrial.ops.attention import cases, checks, kernels, pytorch
from torch_vidrial.ops.attention.reference import default_scale
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel

_LOG2_E = math.log2(math.e)
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
# Positions, their differences and tile counts are 32-bit in the kernel.
_LARGEST_COUNT = 1 << 30
_DTYPES = (torch.bfloat16, torch.float16)


@functools.cache
def _spec(dtype: torch.dtype, head_size: int, value_size: int, causal: bool) -> kernels.Spec:
    padded_head, padded_value = (-(-size // 16) * 16 for size in (head_size, value_size))
    return kernels.Spec(dtype, padded_head, padded_value, causal, value_size % 8 == 0)


@kernel(
    "vidrial::attention",
    header=headers.own_dir() / "vidrial/attention/forward.cuh",
    struct="vidrial::attention::Forward",
    capabilities=[90],
    tuning=kernels.Tuning,
    valid=kernels.valid,
    promising=kernels.promising,
    heuristic=kernels.heuristic,
    revision=kernels.REVISION,
    table=Path(__file__).with_name("table.json"),
    table_spec=kernels.table_spec,
    reference=pytorch.formula,
    fallback=pytorch.fused,
    example=cases.example,
    cases=cases.TABLE_CASES,
    peers={
        "cuDNN": pytorch.on_back_end("CUDNN_ATTENTION"),
        "FlashAttention-2": pytorch.on_back_end("FLASH_ATTENTION"),
    },
)
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Call[list[Tensor]]:
    """The output and, with `return_lse`, the log-sum-exp."""
    batch, heads, rows, keys, head_size, value_size = checks.check_tensors(q, k, v)
    checks.check_scale(scale)

    # As with PyTorch, the heads and the length are ordered in memory as they are in q.
    _, head_stride, row_stride, _ = q.stride()
    if head_stride < row_stride:
        strides = (rows * heads * value_size, value_size, heads * value_size, 1)
    else:
        strides = (rows * heads * value_size, rows * value_size, value_size, 1)
    out = q.new_empty_strided((batch, heads, rows, value_size), strides)
    lse = q.new_empty((batch, heads, rows), dtype=torch.float32) if return_lse else None
    result = [out] if lse is None else [out, lse]

    problems = batch * heads
    # Sizes are symbolic under torch.compile, where any test of one would specialise the graph.
    if not isinstance(problems + rows + keys + head_size + value_size, int) or problems * rows == 0:
        return Call(result)
    if keys == 0:
        return Call([out.zero_()] if lse is None else [out.zero_(), lse.fill_(-math.inf)])
    if q.dtype not in _DTYPES:
        return Call(result, unsupported=f"its kernels take bfloat16 and float16, not {q.dtype}")
    if not (0 < head_size <= 256 and 0 < value_size <= 256):
        reason = f"its kernels take head sizes from 1 to 256, not {head_size} and {value_size}"
        return Call(result, unsupported=reason)
    if max(rows, keys, problems * (rows // 64 + 1)) > _LARGEST_COUNT:
        return Call(result, unsupported="a length, or the number of tiles, is over 2^30")

    # The kernel finds a row's largest score before it scales, so its scale must be positive.
    scale = default_scale(head_size) if scale is None else scale
    if scale <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    scale, diagonal = max(scale * _LOG2_E, _SMALLEST_SCALE), 0 if top_left else keys - rows

    def grid(tuning: kernels.Tuning, gpu: Target) -> int:
        query_tiles = -(-rows // (tuning.warpgroups * kernels.ROWS_PER_WARPGROUP))
        return min(gpu.multiprocessors, problems * query_tiles)

    return Call(
        result,
        _spec(q.dtype, head_size, value_size, causal),
        (q, k, v, out, lse, scale, diagonal),
        grid,
        {"queries": rows, "keys": keys, "heads": problems},
    )


@torch.library.register_vmap(forward.op)
def _fold_into_batch(
    info: Any, dims: tuple[int | None, ...], q: Tensor, k: Tensor, v: Tensor, *options: Any
) -> tuple[list[Tensor], list[int]]:
    q, k, v = (
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip((q, k, v), dims, strict=False)
    )
    result = forward.op(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *options)
    return [x.unflatten(0, q.shape[:2]) for x in result], [0] * len(result)
