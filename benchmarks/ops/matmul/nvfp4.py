"""NVFP4 weights, against the same weights in bfloat16."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import bytes_of, cold, judge_by, random
from ops.matmul.narrow import LAYERS, Shape, named
from torch_vidrial.nvfp4 import Quantized

PLAIN = named(
    [(1, *layer) for layer in LAYERS]
    + [(m, 14336, 4096) for m in (8, 16, 64, 256, 1024, 4096)]
    + [(4096, 4096, 14336), (4096, 28672, 8192)]
)
ONE_LAYER = named([(m, 14336, 4096) for m in (1, 16, 4096)])


class Experts(NamedTuple):
    experts: int
    n: int
    k: int
    rows: int  # for each, on average
    even: bool


# One GPU's share of the experts, as in experts.py.
_EXPERTS = {
    "mixtral up": (8, 14336, 4096),
    "qwen3-30b up": (128, 1536, 2048),
    "qwen3-30b down": (128, 2048, 768),
    "deepseek-v3 up": (32, 4096, 7168),
    "deepseek-v3 down": (32, 7168, 2048),
}
GROUPED = {
    f"{name}, {rows} {'each' if even else 'on average'}": Experts(*layer, rows, even)
    for name, layer in _EXPERTS.items()
    for rows, even in ((4, False), (16, True), (16, False))
} | {"8 of 4096 x 4096, 4096 each": Experts(8, 4096, 4096, 4096, True)}


def _quantized(*shape: int) -> tuple[Quantized, Tensor]:
    """With a power of two as the global scale, bfloat16 holds the same values exactly."""
    codes, scales, global_scale = tv.nvfp4.quantize(random(*shape))
    found = Quantized(codes, scales, torch.full_like(global_scale, 2**-9))
    return found, tv.nvfp4.dequantize(*found)


def plain_row(shape: Shape, contest: Contest, quantized_a: bool = False) -> Row:
    m, n, k = shape
    (weight, b), (given, a) = _quantized(n, k), _quantized(m, k)
    a = a if quantized_a else random(m, k)
    packed, weights = cold(*weight), cold(b.T)
    contest.enter(
        {
            OURS: lambda: tv.nvfp4.matmul(given if quantized_a else a, *next(packed)),
            f"{OURS} bf16": lambda: tv.matmul(a, *next(weights)),
            "cuBLAS": lambda: a @ next(weights)[0],
        }
    )
    times = contest.run(judge_by(F.linear, a, b))
    return {"bytes": bytes_of(*weight[:2]), "in_mean": m == 1, **times}


def _gated(a: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(a, gate)) * F.linear(a, up)


def dual_row(shape: Shape, contest: Contest) -> Row:
    m, n, k = shape
    a, (gate, b_gate), (up, b_up) = random(m, k, scale=k**-0.5), _quantized(n, k), _quantized(n, k)
    gates, ups, weights = cold(*gate), cold(*up), cold(b_gate, b_up)
    contest.enter(
        {
            OURS: lambda: tv.nvfp4.dual_matmul(a, Quantized(*next(gates)), Quantized(*next(ups))),
            f"{OURS} bf16": lambda: tv.dual_matmul(a, *(x.T for x in next(weights))),
            "cuBLAS": lambda: _gated(a, *next(weights)),
        }
    )
    times = contest.run(judge_by(_gated, a, b_gate, b_up))
    return {"bytes": 2 * bytes_of(*gate[:2]), "in_mean": m <= 16, **times}


def grouped_row(shape: Experts, contest: Contest) -> Row:
    """Unless the groups are even, which cuBLAS needs, each token picks its expert at random."""
    count, n, k, rows, even = shape
    picks = torch.randint(count, (count * rows,), generator=torch.Generator().manual_seed(0))
    sizes = torch.full((count,), rows) if even else picks.bincount(minlength=count)
    offs, a, (weight, b) = (
        sizes.cumsum(0).int().cuda(),
        random(count * rows, k),
        _quantized(count, n, k),
    )
    packed, weights = cold(*weight), cold(b.mT)
    groups = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]

    def by_slices(a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([F.linear(a[group], x) for group, x in zip(groups, b, strict=True)])

    runs: dict[str, Callable[[], Tensor]] = {
        OURS: lambda: tv.nvfp4.grouped_matmul(a, *next(packed), offs=offs),
        "F.grouped_mm": lambda: F.grouped_mm(a, *next(weights), offs=offs),
    }
    if even:
        runs["cuBLAS"] = lambda: (a.view(count, rows, k) @ next(weights)[0]).flatten(0, 1)
    contest.enter(runs)
    times = contest.run(judge_by(by_slices, a, b))
    return {"bytes": bytes_of(*weight[:2]), "in_mean": rows <= 16, **times}
