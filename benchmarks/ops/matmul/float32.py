"""`tv.matmul` in float32, at either of PyTorch's precisions."""

import torch
from harness.contest import Contest, Row
from harness.machine import matmul_precision

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul.common import cold, judge_by

# The letters say of a and b whether each is row-major or column-major.
Shape = tuple[int, int, int, str]
SHAPES = {
    f"m{m} n{n} k{k} {orders}": (m, n, k, orders)
    for m, n, k, orders in (
        *((4096, 4096, 4096, orders) for orders in ("rc", "rr", "cr")),
        (8192, 8192, 512, "rc"),
        (2048, 2048, 2048, "rc"),
        (1024, 1024, 1024, "rc"),
        (256, 256, 256, "rc"),
        (256, 256, 65536, "cr"),
        (16, 14336, 4096, "rc"),
    )
}


def row(shape: Shape, contest: Contest, precision: str) -> Row:
    m, n, k, orders = shape
    a, b = torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")
    a, b = (x if o == "r" else x.T.contiguous().T for x, o in zip((a, b), orders, strict=True))
    copies = cold(b)
    with matmul_precision(precision):
        functions = {OURS: tv.matmul, "cuBLAS": torch.matmul}
        contest.enter({name: lambda f=f: f(a, *next(copies)) for name, f in functions.items()})
        with tv.testing.at_matmul_precision():
            judge = judge_by(torch.matmul, a, b)
    return {"flops": 2 * m * n * k, **contest.run(judge)}
