"""torch.ops.vidrial.attention: from a call's tensors to the forward kernel's arguments."""

import functools
import math
from pathlib import Path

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

_spec = functools.cache(kernels.Spec)


def _unsupported(q: Tensor, v: Tensor) -> str | None:
    (batch, heads, rows, head_size), (_, _, keys, value_size) = q.shape, v.shape
    if q.dtype != torch.bfloat16 and q.dtype != torch.float16:
        return f"its kernels take bfloat16 and float16, not {q.dtype}"
    if not 0 < head_size <= 256 or value_size > 256:
        return f"its kernels take head sizes from 1 to 256, not {head_size} and {value_size}"
    if value_size == 0 or max(rows, keys, batch * heads * (rows // 64 + 1)) > _LARGEST_COUNT:
        return f"its kernels do not take the shapes {tuple(q.shape)} and {tuple(v.shape)}"
    return None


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
) -> Call[tuple[Tensor, Tensor]]:
    """The output, and the log-sum-exp, which is empty unless `return_lse`."""
    checks.check_tensors(q, k, v)
    checks.check_scale(scale)
    (batch, heads, rows, head_size), (_, _, keys, value_size) = q.shape, v.shape

    # Always (batch, length, heads, size) in memory, so that merging the heads copies nothing.
    width = max(value_size, 1)
    strides = (rows * heads * width, width, heads * width, 1)
    out = q.new_empty_strided((batch, heads, rows, value_size), strides)
    lse = q.new_empty((batch, heads, rows) if return_lse else (0,), dtype=torch.float32)
    if not isinstance(batch * heads * rows * keys * head_size * value_size, int):
        return Call((out, lse))  # tracing with symbolic sizes, which must not be specialised

    if batch * heads * rows == 0:
        return Call((out, lse))
    if keys == 0:
        return Call((out.zero_(), lse.fill_(-math.inf)))
    if reason := _unsupported(q, v):
        return Call((out, lse), unsupported=reason)

    # The kernel finds a row's largest score before it scales, so its scale must be positive.
    scale = default_scale(head_size) if scale is None else scale
    if scale <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)

    def grid(tuning: kernels.Tuning, gpu: Target) -> int:
        query_tiles = -(-rows // (tuning.warpgroups * kernels.ROWS_PER_WARPGROUP))
        return min(gpu.multiprocessors, batch * heads * query_tiles)

    padded_sizes = -(-head_size // 16) * 16, -(-value_size // 16) * 16
    return Call(
        (out, lse),
        _spec(q.dtype, *padded_sizes, causal, value_size % 8 == 0),
        (
            *(q, k, v, out, lse if return_lse else None),
            max(scale * _LOG2_E, _SMALLEST_SCALE),
            0 if top_left else keys - rows,
        ),
        grid,
        {"queries": rows, "keys": keys, "heads": batch * heads},
    )
