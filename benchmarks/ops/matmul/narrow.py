"""A few tokens times a weight."""

from collections.abc import Callable

import torch
from harness.contest import Contest, Row, Run
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import bytes_of, cold, judge_by, random

# The (N, K) of the layers of Llama 3 8B, and the MLP of 70B.
LAYERS = [(4096, 4096), (6144, 4096), (14336, 4096), (4096, 14336), (28672, 8192), (8192, 28672)]
Shape = tuple[int, int, int]


def named(shapes: list[Shape]) -> dict[str, Shape]:
    return {"m{} n{} k{}".format(*shape): shape for shape in shapes}


SKINNY = named([(m, *layer) for layer in LAYERS for m in (1, 4, 16)])


def skinny_row(
    shape: Shape, contest: Contest, row_major: bool = False, chained: bool = True
) -> Row:
    """Unless `chained`, a kernel of PyTorch's runs before each, so that ours cannot overlap."""
    m, n, k = shape
    a, b = random(m, k), random(k, n) if row_major else random(n, k).T
    weights = cold(b)

    def run(multiply: Callable[..., Tensor]) -> Run:
        return lambda: multiply(a if chained else a * 1, *next(weights))

    contest.enter({OURS: run(tv.matmul), "cuBLAS": run(torch.matmul)})
    return {"bytes": bytes_of(b), **contest.run(judge_by(lambda a, b: a @ b, a, b))}
