"""The backward's statistics, and csrc/vidrial/attention/deltas.cuh, which finds them alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import headers
from torch_vidrial.ops.attention import remainders
from torch_vidrial.ops.attention.variants import ROWS_PER_WARPGROUP
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel
from torch_vidrial.tuning.space import NoTuning

# The planes of the statistics, as in csrc/vidrial/attention/statistics.cuh.
_OFFSETS, DELTAS = 1, 2


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    value_size: int
    aligned: bool


def deltas_of(
    out: Tensor, remainder: Tensor, eps: float, d_out: Tensor, d_lse: Tensor | None
) -> Tensor:
    found = (remainders.added(out, remainder, eps) * d_out).sum(-1)
    return found if d_lse is None else found - d_lse


def formula(
    out: Tensor, remainder: Tensor, eps: float, d_out: Tensor, d_lse: Tensor | None, saved: Tensor
) -> Tensor:
    deltas = deltas_of(out, remainder, eps, d_out, d_lse)
    empty = saved[:, :, _OFFSETS, None] == -math.inf
    return torch.cat([saved, deltas[:, :, None]], 2).masked_fill(empty, 0)


def new_statistics(saved: Tensor) -> Tensor:
    """With a plane more than the forward has saved, in rows that can be read 16 bytes at a time."""
    batch, heads, _, rows = saved.shape
    return saved.new_empty((batch, heads, 3, -(-rows // 4) * 4))[..., :rows]


def _example(
    device: str, value_size: int = 128, dtype: torch.dtype = torch.bfloat16, length: int = 4096
) -> tuple[Any, ...]:
    out, d_out = torch.randn(2, 4, 16, length, value_size, device=device, dtype=dtype)
    remainder = torch.randint_like(out, -128, 128, dtype=torch.int8)
    saved = torch.randn(4, 16, 2, length, device=device)
    return out, remainder, torch.finfo(dtype).eps, d_out, None, saved


@kernel(
    "vidrial::_attention_deltas",
    header=headers.own_dir() / "vidrial/attention/deltas.cuh",
    struct="vidrial::attention::Deltas",
    tuning=NoTuning,
    reference=formula,
    repeatable=lambda spec: True,
    scaled_by=("out", "d_out"),
    example=_example,
    cases=[{"value_size": size} for size in (64, 128, 192, 256)],
)
def with_deltas(
    out: Tensor, remainder: Tensor, eps: float, d_out: Tensor, d_lse: Tensor | None, saved: Tensor
) -> Call[Tensor]:
    """The forward's statistics with a third plane.

    `eps` is that of `out`, and tells the remainder's unit to a reference that gets it in float64.
    """
    batch, heads, rows, size = out.shape
    statistics = new_statistics(saved)
    if not isinstance(size, int):  # symbolic
        return Call(statistics)
    spec = Spec(out.dtype, -(-size // 64) * 64, size % 8 == 0)
    blocks = batch * heads * -(-rows // ROWS_PER_WARPGROUP)
    arguments = out, remainder, d_out, d_lse, saved, statistics
    return Call(statistics, spec, arguments, lambda tuning, gpu: blocks)
