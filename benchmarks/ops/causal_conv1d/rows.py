"""`tv.causal_conv1d` with a bias and SiLU, against a copy of as many bytes and against PyTorch."""

from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.conv.depthwise import judge_of, results
from ops.matmul.common import random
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
