"""The products of a mixture-of-experts layer."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import judge_by, random


class Shape(NamedTuple):
    experts: int
    tokens: int  # counted once for each expert that they visit
    n: int
    k: int
    skewed: bool


# One GPU's share of the experts. "Up" holds the gate too, except in Mixtral.
_LAYERS = {
    "mixtral up": (8, 8192, 14336, 4096),
    "mixtral down": (8, 8192, 4096, 14336),
    "qwen3-30b up": (128, 32768, 1536, 2048),
    "qwen3-30b down": (128, 32768, 2048, 768),
    "deepseek-v3 up": (32, 16384, 4096, 7168),
    "deepseek-v3 down": (32, 16384, 7168, 2048),
    "qwen3-30b up, few tokens": (128, 2048, 1536, 2048),
}
SHAPES = {
    f"{name}, {'skewed' if skewed else 'even'}": Shape(*layer, skewed)
    for name, layer in _LAYERS.items()
    for skewed in (False, True)
}


def ends(shape: Shape) -> Tensor:
    """Skewed sizes follow Zipf's law, shuffled. All are multiples of 8, which PyTorch's K needs."""
    ranks = torch.randperm(shape.experts, generator=torch.Generator().manual_seed(0)) + 1
    shares = ranks.double() ** -float(shape.skewed)
    return (8 * (shares.cumsum(0) / shares.sum() * shape.tokens / 8).round()).int().cuda()


def row(shape: Shape, contest: Contest, weight_gradient: bool) -> Row:
    experts, tokens, n, k, _ = shape
    offs, x = ends(shape), random(tokens, k)
    a, b = (random(tokens, n).T, x) if weight_gradient else (x, random(experts, n, k).mT)
    groups = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]

    def by_slices(a: Tensor, b: Tensor) -> Tensor:
        if weight_gradient:
            return torch.stack([a[:, group] @ b[group] for group in groups])
        return torch.cat([a[group] @ weight for group, weight in zip(groups, b, strict=True)])

    contest.enter(
        {
            OURS: lambda: tv.grouped_matmul(a, b, offs=offs),
            "F.grouped_mm": lambda: F.grouped_mm(a, b, offs=offs),
        }
    )
    return {"flops": 2 * tokens * n * k, **contest.run(judge_by(by_slices, a, b))}
