"""The pass that writes two float32 tensors as bfloat16 parts, for the tensor cores."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import kernel

_ROWS, _COLS = 64, 32  # of a block


@dataclass(frozen=True)
class Spec:
    parts: int
    aligned: bool


def _parts_of(x: Tensor, parts: int) -> Tensor:
    x = x.float()
    rest = x.where(x.isfinite(), 0)
    found = [(rest.view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()]
    for _ in range(parts - 1):
        rest = rest - found[-1]
        found.append(rest.bfloat16())
    return torch.cat([*found[:-1], found[-1].where(x.isfinite(), x.bfloat16())])


def reference(a: Tensor, b: Tensor, parts: int, lengths: Tensor | None = None) -> list[Tensor]:
    return [_parts_of(a, parts), _parts_of(b, parts)]


def _example(
    device: str, parts: int = 3, heads: int = 16, head_size: int = 128, length: int = 4096
) -> tuple[Any, ...]:
    return *torch.randn(2, 2, length, heads, head_size, device=device).transpose(2, 3), parts


@kernel(
    "_attention_split_operand",
    "attention/split_operand.cuh",
    "attention::SplitOperand",
    reference=reference,
    example=_example,
    cases=[{"parts": parts} for parts in (3, 2)],
)
def split(a: Tensor, b: Tensor, parts: int, lengths: Tensor | None = None) -> Call[list[Tensor]]:
    """Each part is a batch of its own, in rows that TMA can read. Dead rows stay unwritten."""
    (batch, heads, rows, _), sizes = a.shape, (a.shape[3], b.shape[3])
    results = [
        a.new_empty((parts * batch, heads, rows, -(-n // 8) * 8), dtype=torch.bfloat16)[..., :n]
        for n in sizes
    ]
    blocks = batch * heads * -(-rows // _ROWS) * sum(-(-n // _COLS) for n in sizes)
    spec = Spec(parts, all(n % 4 == 0 for n in sizes))
    return Call(results, spec, (a, b, *results, lengths), lambda tuning, gpu: blocks)


def streamed(a: Tensor, b: Tensor, parts: int, lengths: Tensor | None) -> list[Tensor]:
    """As the forward and the backward take the tensors whose tiles they stream."""
    if parts == 1:
        return [a, b]
    heads = a.shape[1]
    # What is broadcast is split once. The kernels take one batch for all.
    if a.stride(0) == 0 and b.stride(0) == 0:
        a, b, lengths = a[:1], b[:1], None
    if a.stride(1) == 0 and b.stride(1) == 0:
        a, b = a[:, :1], b[:, :1]
    return [x.expand(-1, heads, -1, -1) for x in split(a, b, parts, lengths)]
