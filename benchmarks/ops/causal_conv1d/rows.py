"""`tv.causal_conv1d` with a bias and SiLU, against a copy of as many bytes and against PyTorch."""

from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.conv.depthwise import judge_of, results
from ops.matmul.common import bytes_of, cold, judge_by, random
from torch_vidrial.ops.causal_conv1d import reference
from torch_vidrial.ops.causal_conv1d.kernels import cases
from torch_vidrial.ops.causal_conv1d.params import Params, new_like

PEERS = "copy", "PyTorch"
WIDTH = 4


class Shape(NamedTuple):
    batch: int
    channels: int
    length: int
    projection: int = 0  # the width of the (B, T, ...) of which x is a slice, or 0 for (B, C, T)
    sequences: int = 0


SHAPES = {
    "(4, 4096, 8192), tokens contiguous": Shape(4, 4096, 8192),
    "(4, 4096, 8191), tokens contiguous": Shape(4, 4096, 8191),
    "(4, 4096, 8192), channels contiguous": Shape(4, 4096, 8192, 4096),
    "(8, 5376, 2048), a slice of 10576 channels": Shape(8, 5376, 2048, 10576),
    "(1, 4096, 32768), channels contiguous, 64 sequences": Shape(1, 4096, 32768, 4096, 64),
    "(1, 4096, 32768), tokens contiguous, 64 sequences": Shape(1, 4096, 32768, 0, 64),
}


def _in_pytorch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As Mamba's own fallback has it."""
    sums = F.conv1d(x, weight[:, None], bias, padding=WIDTH - 1, groups=x.shape[1])
    return F.silu(sums[..., : x.shape[2]])


def row(shape: Shape, contest: Contest, train: bool) -> Row:
    batch, channels, length, projection, sequences = shape
    x = random(batch, length, projection)[..., :channels].mT if projection else random(*shape[:3])
    inputs = (
        new_like(x).normal_() if train else None,
        x,
        random(channels, WIDTH, scale=0.5),
        random(channels),
    )
    offsets = cases.offsets("cuda", length, sequences) if sequences else None
    # The forward reads x and writes the output. The backward reads x and d_out, and writes d_x.
    moved = (5 if train else 2) * x.numel() * x.element_size()
    pieces = [x.chunk(2 if train else 1) for x in random(2, moved // 4)]

    def copy() -> None:
        """Training's is in two pieces, since on an H200 one of 640 MiB takes half as long again."""
        for source, target in zip(*pieces, strict=True):
            target.copy_(source)

    ours = partial(tv.causal_conv1d, activation="silu", cu_seqlens=offsets)
    contest.enter({OURS: partial(results, ours, *inputs), "copy": copy})
    if not sequences:
        contest.enter({"PyTorch": partial(results, _in_pytorch, *inputs)})

    def packed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.causal_conv1d(Params(x, weight, bias, "silu", offsets))

    judge = judge_of(packed if sequences else _in_pytorch, *inputs)
    return {"bytes": moved, **contest.run(lambda found: found and judge(found))}


STEPS = {f"batch {batch}, 8192 channels": (batch, 8192) for batch in (1, 16, 64, 256)}


def step_in_pytorch(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As Mamba's own fallback has it."""
    state.copy_(state.roll(-1, 2))[..., -1] = x
    return F.silu((state * weight).sum(2) + bias)


def step_row(shape: tuple[int, int], contest: Contest) -> Row:
    """The states take turns, so that as in a model none is in the L2 cache."""
    x, weight, bias = random(*shape), random(shape[1], WIDTH, scale=0.5), random(shape[1])
    # A step leaves a state like this as it is, so every call has the same result.
    state = x[..., None].repeat(1, 1, WIDTH)
    moved = 2 * bytes_of(x, state)
    inputs, copies = cold(x, state, weight, bias), cold(*random(2, moved // 4))

    def copy() -> None:
        source, target = next(copies)
        target.copy_(source)

    ours = partial(tv.causal_conv1d_update, activation="silu")
    contest.enter({OURS: lambda: ours(*next(inputs)), "copy": copy})
    contest.enter({"PyTorch": lambda: step_in_pytorch(*next(inputs))})
    judge = judge_by(step_in_pytorch, x, state, weight, bias)
    return {"bytes": moved, **contest.run(lambda found: None if found is None else judge(found))}
