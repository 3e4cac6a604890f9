"""A matrix product whose K is on the device."""

from typing import NamedTuple

import torch
from harness.contest import Contest, Judge, Row, Run
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from torch_vidrial.tuning.accuracy import Bound, input_scale


class Shape(NamedTuple):
    m: int
    n: int
    live: int
    capacity: int


SHAPES = {
    f"{shape.m}x{shape.n} k{shape.live}/{shape.capacity}": shape
    for shape in (
        Shape(4096, 4096, 4096, 4096),
        Shape(8192, 8192, 8192, 8192),
        Shape(4096, 4096, 1000, 8192),
        Shape(4096, 4096, 4096, 8192),
        Shape(2048, 14336, 4096, 4096),
        Shape(16, 4096, 16384, 16384),
        Shape(64, 128, 2000, 32768),
        # Outputs that large tiles would divide badly among the SMs.
        Shape(3072, 3072, 3072, 3072),
        *(Shape(size, size, 8192, 8192) for size in (1536, 1280, 1024, 768, 512)),
    )
}


class Gemm:
    """a is row-major. So is b, or with `weight` it is the transpose of a row-major (N, K)."""

    def __init__(self, shape: Shape, weight: bool = False) -> None:
        m, n, live, capacity = shape
        self._a = torch.randn(m, capacity, device="cuda", dtype=torch.bfloat16)
        b = self._a.new_empty(n, capacity).T if weight else self._a.new_empty(capacity, n)
        self._b = b.normal_()
        # Only the padded peer gets zeros past K, so any other that reads too far is wrong.
        self._padded = torch.empty_like(self._a)
        self._k = self._a.new_zeros((), dtype=torch.int32)
        self.resize(live)

    def resize(self, live: int) -> None:
        self._k.fill_(live)
        self._padded.copy_(self._a)[:, live:] = 0
        self._live = self._a[:, :live], self._b[:live]

    def for_any_size(self) -> dict[str, Run]:
        return {
            OURS: lambda: tv.matmul(self._a, self._b, k=self._k),
            "cuBLAS padded": lambda: self._padded @ self._b,
            "Triton": self._triton,
        }

    def for_this_size(self) -> dict[str, Run]:
        a, b = self._live
        return {"cuBLAS exact": lambda: a @ b}

    def _triton(self) -> Tensor:
        from ops.matmul import triton_gemm  # here, as it needs Triton

        return triton_gemm.matmul(self._a, self._b, self._k)

    def judge(self) -> Judge:
        a, b = self._live
        return Bound(a.double() @ b.double(), a @ b, a.dtype, input_scale((a, b))).violation


def row(shape: Shape, contest: Contest, weight: bool) -> Row:
    work = Gemm(shape, weight)
    contest.enter(work.for_any_size() | work.for_this_size())
    flops = 2 * shape.m * shape.n * shape.live
    return {**shape._asdict(), "flops": flops, **contest.run(work.judge())}
