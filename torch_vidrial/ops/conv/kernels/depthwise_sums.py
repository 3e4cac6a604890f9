"""The end of a depthwise weight gradient, csrc/vidrial/conv/depthwise_sums.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.tuning.accuracy import Bound, input_scale


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype


def as_parts(d_weight: Tensor, d_bias: Tensor) -> Tensor:
    """For the reference of a kernel that writes parts: all in one."""
    return torch.cat([d_weight.flatten(1).mT, d_bias[None]])[None]


def parts_add_up(actual: list[Tensor], exact: list[Tensor], p: Any, *_: Any) -> str | None:
    """The check of such a kernel, whose parts come last. Any split of the sums is right."""
    found, wanted = ([*results[:-1], results[-1].sum(0)] for results in (actual, exact))
    dtype = p[0].dtype
    for x, wide in zip(found, wanted, strict=True):
        if reason := Bound(wide, wide.to(dtype), dtype, input_scale([wide])).violation(x):
            return reason
    return None


def _reference(parts: Tensor, weight: Tensor) -> list[Tensor]:
    totals = parts.sum(0).to(weight.dtype)
    return [totals[:-1].mT.reshape(weight.shape), totals[-1]]


def _example(
    device: str, parts: int = 64, channels: int = 200, dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, Tensor]:
    weight = torch.zeros(channels, 1, 7, 7, device=device, dtype=dtype)
    return torch.randn(parts, 50, channels, device=device), weight


@kernel(
    "_conv_depthwise_sums",
    "conv/depthwise_sums.cuh",
    "conv::DepthwiseSums",
    reference=_reference,
    example=_example,
)
def sums(parts: Tensor, weight: Tensor) -> Call[list[Tensor]]:
    """d_weight, contiguous, and d_bias. `parts` is (part, tap or bias, channel)."""
    _, rows, channels = parts.shape
    d_weight, d_bias = results = [weight.new_empty(weight.shape), weight.new_empty(channels)]
    arguments = parts, d_weight.as_strided((channels, rows - 1), (rows - 1, 1)), d_bias
    return Call(results, Spec(weight.dtype), arguments, lambda _, gpu: -(-rows * channels // 32))
