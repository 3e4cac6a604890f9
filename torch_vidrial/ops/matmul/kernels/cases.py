"""Inputs for the command line, and the shapes that the shipped table is measured on."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.ops.matmul.params import DualParams, GroupedParams, Params


def bias_and_gelu(like: Tensor, cols: int) -> Any:
    """A traced epilogue."""
    bias = like.new_empty(cols).normal_().requires_grad_()
    with torch.enable_grad():
        traced = tracing.trace(
            lambda x, row, col: F.gelu(x + bias[col]), "epilogue", "fii", torch.float32, like
        )
    return traced._replace(tensors=[bias.detach()])


def example(
    device: str,
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    batch: int = 1,
    live_k: int | None = None,
    column_major_a: bool = False,
    column_major_b: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Params:
    def matrices(rows: int, cols: int, column_major: bool) -> Tensor:
        if column_major:
            return matrices(cols, rows, False).mT
        return torch.randn(batch, rows, cols, device=device, dtype=dtype)

    live = None if live_k is None else torch.tensor(live_k, device=device)
    return Params(matrices(m, k, column_major_a), matrices(k, n, column_major_b), k=live)


_SHAPES = [
    # Large outputs, with a long K and a short one.
    (8192, 8192, 8192, 1),
    (4096, 4096, 4096, 1),
    (4096, 4096, 256, 1),
    (2048, 2048, 2048, 1),
    # Outputs that fill the GPU once or less, flat ones, and many small ones.
    (1024, 2048, 2048, 1),
    (1024, 1024, 256, 1),
    (256, 256, 256, 1),
    (128, 16384, 4096, 1),
    (16, 16384, 4096, 1),
    (16384, 128, 4096, 1),
    (256, 256, 256, 128),
    (64, 64, 256, 1024),
    # Outputs that tiles of 128 or 256 would divide badly among the SMs.
    (3072, 3072, 3072, 1),
    (2304, 2304, 4096, 1),
    (1664, 1664, 8192, 1),
    (1536, 1536, 8192, 1),
    (1536, 1536, 2048, 1),
    (1152, 1152, 8192, 1),
    (1152, 1152, 2048, 1),
    # Those that may be split along K.
    (1024, 1024, 4096, 1),
    (512, 512, 8192, 1),
    (256, 256, 1024, 1),
    (128, 4096, 4096, 1),
    (4096, 128, 4096, 1),
    (16, 4096, 8192, 1),
    (64, 128, 8192, 1),
    (64, 128, 65536, 1),
    (64, 4096, 4096, 1),
    (384, 384, 4096, 1),
    (640, 640, 32768, 1),
    (768, 768, 8192, 1),
    (768, 768, 32768, 1),
    (896, 896, 32768, 1),
]
CASES = [dict(zip(("m", "n", "k", "batch"), shape, strict=True)) for shape in _SHAPES]
PEERS = {"cuBLAS, at capacity": lambda p: p.a @ p.b}


def skinny_example(
    device: str,
    m: int = 1,
    n: int = 14336,
    k: int = 4096,
    column_major_b: bool = True,
    dtype: torch.dtype = torch.bfloat16,
) -> Params:
    return example(device, m, n, k, column_major_b=column_major_b, dtype=dtype)


SKINNY_CASES = [{"m": m, "column_major_b": order} for m in (16, 32) for order in (True, False)]


def dual_example(
    device: str,
    m: int = 4096,
    n: int = 14336,
    k: int = 4096,
    column_major_b: bool = True,
    activation: str = "silu",
    for_backward: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> DualParams:
    a, b, *_ = example(device, m, 2 * n, k, column_major_b=column_major_b, dtype=dtype)
    b_gate, b_up = (b[0] / k**0.5).chunk(2, 1)
    return DualParams(a[0], b_gate, b_up, activation, for_backward)


DUAL_CASES = [
    {"m": m, "n": n, "k": k}
    for m, n, k in (
        (4096, 16384, 4096),
        (256, 16384, 4096),
        (16, 16384, 4096),
        (4096, 4096, 1024),
        (256, 4096, 1024),
        (16, 4096, 1024),
    )
]


def grouped_example(
    device: str,
    groups: int = 8,
    tokens: int = 8192,
    n: int = 4096,
    k: int = 4096,
    along_k: bool = False,
    column_major_b: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = False,
    float_output: bool = False,
) -> GroupedParams:
    """Tokens through experts of (k, n), or `along_k` the experts' gradient. Groups vary by half."""
    ends = torch.arange(1, groups + 1, device=device) * tokens // groups
    ends[:-1] -= torch.randint(tokens // groups // 2 + 1, (groups - 1,), device=device)
    x, d_out = (torch.randn(tokens, size, device=device, dtype=dtype) for size in (k, n))
    biases = torch.randn(groups, 1, n, device=device, dtype=dtype) if bias else None
    options = ends.int(), biases, float_output
    if along_k:
        return GroupedParams(x.T, d_out, *options)
    weights = example(device, 1, n, k, groups, column_major_b=column_major_b, dtype=dtype).b
    return GroupedParams(x, weights, *options)


GROUPED_CASES = [
    {"groups": groups, "tokens": groups * each, "n": n, "k": k, "along_k": along_k}
    for along_k in (False, True)
    for groups, each, n, k in (
        (8, 2048, 4096, 4096),
        (64, 512, 1024, 2048),
        (64, 128, 1024, 2048),
        (64, 16, 1024, 2048),
        (8, 16, 8192, 4096),
    )
]
