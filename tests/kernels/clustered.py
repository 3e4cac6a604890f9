"""A kernel that sweeps the size of its clusters, with multicast and distributed shared memory."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import torch_vidrial as tv

ROWS, DEPTH = 64, 32


@dataclass(frozen=True)
class Spec:
    pass


@dataclass(frozen=True)
class Tuning:
    blocks_per_cluster: int = tv.choices(2, 4, 1)


@tv.kernel(
    "tests::clustered",
    header=Path(__file__).with_suffix(".cuh"),
    struct="Clustered",
    tuning=Tuning,
    reference=lambda a, b, mistake: (a.double() @ b.double().T, a[:, :DEPTH].clone()),
    repeatable=True,
)
def clustered(a: Tensor, b: Tensor, mistake: int = 0) -> tv.Call[tuple[Tensor, Tensor]]:
    rows = a.shape[0]
    results = a.new_empty(rows, b.shape[0], dtype=torch.float32), a.new_empty(rows, DEPTH)

    def grid(tuning: Tuning, gpu: tv.Target) -> int:
        size = tuning.blocks_per_cluster
        return torch.sym_min(gpu.multiprocessors, -(-rows // (size * ROWS)) * size)

    return tv.Call(results, Spec(), (a, b, *results, mistake), grid)
