"""The backward's statistics, and csrc/vidrial/attention/deltas.cuh, which finds them alone."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention import remainders
from torch_vidrial.ops.attention.kernels.variants import ROWS_PER_WARPGROUP
from torch_vidrial.ops.built_in import kernel

# The planes of the statistics, as in csrc/vidrial/attention/statistics.cuh.
_OFFSETS, DELTAS = 1, 2


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    value_size: int  # or as much of it as is loaded at a time
    aligned: bool


def spec_of(dtype: torch.dtype, value_size: int) -> Spec:
    return Spec(dtype, min(-(-value_size // 64) * 64, 512 // dtype.itemsize), value_size % 8 == 0)


class Output(NamedTuple):
    """The forward's, and its gradients."""

    out: Tensor
    remainder: Tensor
    eps: float  # of `out`. It tells the remainder's unit to a reference that gets it in float64.
    d_out: Tensor
    d_lse: Tensor | None

    def deltas(self) -> Tensor:
        found = (remainders.added(self.out, self.remainder, self.eps) * self.d_out).sum(-1)
        return found if self.d_lse is None else found - self.d_lse


def formula(output: Output, saved: Tensor) -> Tensor:
    empty = saved[:, :, _OFFSETS, None] == -math.inf
    return torch.cat([saved, output.deltas()[:, :, None]], 2).masked_fill(empty, 0)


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
    return Output(out, remainder, torch.finfo(dtype).eps, d_out, None), saved


@kernel(
    "_attention_deltas",
    "attention/deltas.cuh",
    "attention::Deltas",
    reference=formula,
    scaled_by=("out", "d_out"),
    example=_example,
    cases=[{"value_size": size} for size in (64, 128, 192, 256)],
)
def with_deltas(output: Output, saved: Tensor) -> Call[Tensor]:
    """The forward's statistics with a third plane."""
    (out, remainder, _, d_out, d_lse), statistics = output, new_statistics(saved)
    batch, heads, rows, size = out.shape
    blocks = batch * heads * -(-rows // ROWS_PER_WARPGROUP)
    arguments = out, remainder, d_out, d_lse, saved, statistics
    return Call(statistics, spec_of(out.dtype, size), arguments, lambda tuning, gpu: blocks)
