"""A plain FlashAttention forward. docs/tutorial.md explains it."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import torch_vidrial as tv


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    head_size: int
    causal: bool
    tf32: bool  # whether float32 takes one TF32 product, and not three


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = tv.choices(2, 3, 1)  # each takes 64 queries
    key_tile: int = tv.choices(64, 128, 32)


def valid(spec: Spec, tuning: Tuning, gpu: tv.Target) -> bool:
    rows = 64 * tuning.warpgroups + 4 * tuning.key_tile  # two stages of keys, and of values
    return rows * spec.head_size * spec.dtype.itemsize + 3 * 1024 <= gpu.shared_bytes


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


def example(
    device: str,
    length: int = 4096,
    head_size: int = 128,
    causal: bool = True,
    dtype: torch.dtype = torch.bfloat16,
) -> tuple[Tensor | bool, ...]:
    return *torch.randn(3, 1, 16, length, head_size, device=device, dtype=dtype), causal


@tv.kernel(
    "examples::flash_attention",
    header=Path(__file__).with_suffix(".cuh"),
    struct="Attention",
    tuning=Tuning,
    valid=valid,
    reference=reference,
    example=example,
)
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> tv.Call[Tensor]:
    if q.dim() != 4 or k.shape != v.shape or k.shape != (*q.shape[:2], *k.shape[2:3], q.shape[3]):
        raise ValueError("q must be (B, H, L, D), and k and v (B, H, S, D)")
    (batch, heads, length, size), out = q.shape, q.new_empty(q.shape)
    if q.dtype not in (torch.float32, torch.bfloat16) or size not in (64, 128) or not k.shape[2]:
        return tv.Call(
            out, unsupported="it takes float32 and bfloat16, heads of 64 or 128, and S > 0"
        )
    tf32 = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return tv.Call(
        out,
        Spec(q.dtype, size, causal, tf32),
        arguments=(q, k, v, out, math.log2(math.e) / math.sqrt(size)),
        grid=lambda tuning, gpu: batch * heads * -(-length // (64 * tuning.warpgroups)),
        sizes={"length": length},
    )
