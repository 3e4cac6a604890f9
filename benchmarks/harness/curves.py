"""Time against live size. Only the exact-size peer is captured again for each size."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ops.attention import decode
from ops.matmul import gemm

from harness.contest import Contest, Row


class Curve(NamedTuple):
    axis: str
    sizes: tuple[int, ...]
    work: Callable[[int], gemm.Gemm | decode.Decode]


CURVES = {
    "4096 x 4096 GEMM, capacity 8,192": Curve(
        "live K",
        (128, 512, 1000, 2048, 3000, 4096, 5000, 6144, 7000, 8192),
        lambda live: gemm.Gemm(gemm.Shape(4096, 4096, live, 8192)),
    ),
    "decode at batch 8, capacity 32,768": Curve(
        "live keys",
        (512, 2000, 4096, 10000, 16384, 25000, 32768),
        lambda live: decode.Decode([live] * 8),
    ),
}


def rows(curve: Curve, contest: Contest) -> Iterator[Row]:
    # Captured at the smallest size, where a sample takes in enough calls to time every size well.
    work = curve.work(min(curve.sizes))
    contest.enter(work.for_any_size())
    for size in curve.sizes:
        work.resize(size)
        contest.enter(work.for_this_size())
        yield {"name": f"{curve.axis} {size}", "size": size, **contest.run(work.judge())}
