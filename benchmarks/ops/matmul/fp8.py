"""The three products on FP8 operands, with scales by "tensor", "row" or "block"."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from harness.contest import Contest, Judge, Row, Run
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.matmul import experts
from ops.matmul.common import cold
from torch_vidrial.ops.matmul.fp8.kernels.cases import operand
from torch_vidrial.ops.matmul.fp8.scales import Scaled
from torch_vidrial.tuning.accuracy import Bound

SCALINGS = "tensor", "row", "block"
# The (N, K) of Llama 3 8B's four projections, of one of 70B's, and of one of DeepSeek-V3's.
_LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (8192, 8192), (7168, 2048)]
Shape = tuple[int, int, int]


def _named(layers: list[tuple[int, int]], rows: tuple[int, ...]) -> dict[str, Shape]:
    return {f"m{m} n{n} k{k}": (m, n, k) for m in rows for n, k in layers}


SHAPES = _named(_LAYERS, (16, 32, 64, 96, 128, 160, 192, 256, 384, 512, 1024, 8192))
DECODE = _named(_LAYERS, (16,))
DUAL = _named([(14336, 4096), (2048, 7168)], (16, 256, 4096))
GROUPED = {name: shape for name, shape in experts.SHAPES.items() if shape.skewed}


def _inputs(m: int, n: int, k: int, scaling: str) -> tuple[Scaled, Scaled]:
    """The scales lie as cuBLAS wants them."""
    a, a_scale = operand("cuda", m, k, scaling=scaling, is_b=False)
    b, b_scale = operand("cuda", n, k, scaling=scaling, is_b=True)
    return Scaled(a, a_scale.T.contiguous().T, False), Scaled(b, b_scale, True)


def _scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, **options: Any) -> Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16, **options)


def _judge(a: Scaled, formula: Callable[[Tensor, slice], Tensor]) -> Judge:
    """On a sample of the rows, which the formula gets in float64."""
    rows = slice(None, None, len(a.values) // 128 | 1)
    scale = a.scale if a.scale.numel() == 1 else a.scale[rows]
    exact = formula(Scaled(a.values[rows], scale, False).dequantized(torch.float64), rows)
    plain = exact + 4 * (exact.bfloat16() - exact)  # the peers round twice, or have short sums
    return lambda out: Bound(exact, plain, torch.bfloat16, 0).violation(out[rows])


def row(shape: Shape, contest: Contest, scaling: str, chained: bool = True) -> Row:
    """Unless `chained`, a kernel of PyTorch's runs before each, so that ours cannot overlap."""
    (m, n, k), (a, b) = shape, _inputs(*shape, scaling)
    weights = cold(b.values, b.scale)

    def run(multiply: Callable[..., Tensor], **options: Any) -> Run:
        def call() -> Tensor:
            (values, scale), a_scale = next(weights), a.scale if chained else a.scale * 1
            return multiply(a.values, values, a_scale=a_scale, b_scale=scale, **options)

        return call

    contest.enter({OURS: run(tv.matmul), "_scaled_mm": run(_scaled_mm)})
    if scaling != "block":  # for which cuBLAS has none
        contest.enter({"fast_accum": run(_scaled_mm, use_fast_accum=True)})
    judge = _judge(a, lambda x, _: x @ b.dequantized(torch.float64))
    return {"flops": 2 * m * n * k, **contest.run(judge)}


def dual_row(shape: Shape, contest: Contest, scaling: str) -> Row:
    """The peer is one product with both weights, and then PyTorch's activation."""
    m, n, k = shape
    a, both = _inputs(m, 2 * n, k, scaling)
    weights = cold(both.values, both.scale)

    def ours(values: Tensor, scale: Tensor) -> Tensor:
        b_scale: Any = scale if scaling == "tensor" else scale.chunk(2, 1)
        return tv.dual_matmul(a.values, *values.chunk(2, 1), a_scale=a.scale, b_scale=b_scale)

    def gated(products: Tensor) -> Tensor:
        return F.silu(products[:, :n]) * products[:, n:]

    def peer(values: Tensor, scale: Tensor) -> Tensor:
        return gated(_scaled_mm(a.values, values, a.scale, scale))

    contest.enter({OURS: lambda: ours(*next(weights)), "_scaled_mm": lambda: peer(*next(weights))})
    judge = _judge(a, lambda x, _: gated(x @ both.dequantized(torch.float64)))
    return {"flops": 4 * m * n * k, **contest.run(judge)}


def grouped_row(shape: experts.Shape, contest: Contest, scaling: str) -> Row:
    """PyTorch has only scales by row. So ours are equal along K, and it gets them by row."""
    count, tokens, n, k, _ = shape
    offs, by_block = experts.ends(shape), scaling == "block"
    a, a_scale = operand("cuda", tokens, k, scaling=scaling, is_b=False)
    b, b_scale = operand("cuda", count, n, k, scaling=scaling, is_b=True)
    if by_block:
        a_scale[:, 1:], b_scale[:, 1:] = a_scale[:, :1], b_scale[:, :1]
    of_rows = a_scale[:, 0].expand(tokens).contiguous()
    of_cols = b_scale[:, 0].repeat_interleave(128 if by_block else 1, 1).expand(-1, n).contiguous()

    def peer(**options: Any) -> Run:
        return lambda: torch._scaled_grouped_mm(
            a, b, of_rows, of_cols, offs, out_dtype=torch.bfloat16, **options
        )

    def by_groups(x: Tensor, rows: slice) -> Tensor:
        ends = [len(range(end)[rows]) for end in offs.tolist()]
        groups = enumerate(itertools.pairwise([0, *ends]))
        return torch.cat([x[i:j] @ b[g].double() * of_cols[g] for g, (i, j) in groups])

    contest.enter(
        {
            OURS: lambda: tv.grouped_matmul(a, b, offs=offs, a_scale=a_scale, b_scale=b_scale),
            "_scaled_grouped_mm": peer(),
            "fast_accum": peer(use_fast_accum=True),
        }
    )
    judge = _judge(Scaled(a, a_scale, False), by_groups)
    return {"flops": 2 * tokens * n * k, **contest.run(judge)}
