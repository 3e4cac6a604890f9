"""Wide heads and float32, against the back end that PyTorch's SDPA picks."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from harness.contest import Contest, Row
from harness.machine import matmul_precision
from harness.tables import Table
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.attention.shapes import Shape, flops
from torch_vidrial.ops.attention.kernels import cases

PEER = "PyTorch"
# Of a result's norm, by suite.
_LARGEST_ERROR = {"wide": 1e-2, "float32": 2e-5, "tf32": 1e-3}


def _shapes(*rows: tuple[int, int, int, int, bool]) -> dict[str, Shape]:
    fields = "batch", "heads", "length", "head_size", "causal"
    return {f"{row[:4]}{' causal' * row[4]}": dict(zip(fields, row, strict=True)) for row in rows}


_WIDE = _shapes(
    (2, 1, 16384, 512, False),
    (1, 16, 8192, 512, True),
    (1, 1, 4096, 512, False),
    (4, 8, 2048, 384, True),
)
_FLOAT32 = _shapes(
    (16, 12, 1024, 64, False),
    (2, 16, 4096, 128, True),
    (2, 8, 4096, 256, True),
    (8, 8, 2048, 32, False),
    (64, 8, 128, 64, False),
)


def _step(
    sdpa: Callable[..., Tensor], inputs: Sequence[Tensor], causal: bool, train: bool
) -> Sequence[Tensor]:
    leaves = [x.detach().requires_grad_(train) for x in inputs]
    out = sdpa(*leaves, is_causal=causal)
    return torch.autograd.grad(out, leaves, inputs[0]) if train else [out]


def _row(suite: str, train: bool, shape: Shape, contest: Contest) -> Row:
    p = cases.example("cuda", dtype=torch.bfloat16 if suite == "wide" else torch.float32, **shape)
    inputs, theirs = (p.q, p.k, p.v), F.scaled_dot_product_attention
    exact = _step(theirs, [x[-1:, -1:].double() for x in inputs], p.causal, train)

    def judge(results: Sequence[Tensor]) -> str | None:
        pairs = zip(results, exact, strict=True)
        errors = torch.stack([(x[-1:, -1:] - right).norm() / right.norm() for x, right in pairs])
        return None if errors.max() < _LARGEST_ERROR[suite] else f"it is off by {errors.max():.1e}"

    step = functools.partial(_step, inputs=inputs, causal=p.causal, train=train)
    sdpas = {OURS: tv.scaled_dot_product_attention, PEER: theirs}
    with matmul_precision("high" if suite == "tf32" else "highest"):  # which each graph keeps
        contest.enter({name: functools.partial(step, sdpa) for name, sdpa in sdpas.items()})
    return {"flops": flops(shape, train), **contest.run(judge)}


TABLES = {
    f"{suite}, {'training' if train else 'forward'}": Table(
        suite, _WIDE if suite == "wide" else _FLOAT32, functools.partial(_row, suite, train)
    )
    for suite in _LARGEST_ERROR
    for train in (False, True)
}
