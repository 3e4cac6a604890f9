"""Tunes the tutorial's attention, and races it against `tv.attention` and PyTorch's SDPA."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness.contest import Contest, Row
from harness.machine import matmul_precision
from harness.tables import Table, main
from ops.attention.peers import OURS
from ops.matmul.common import judge_by

import torch_vidrial as tv
from torch_vidrial.tuning.accuracy import input_scale

sys.path.append(str(Path(__file__).parent.parent / "examples/kernels"))
from flash_attention import attention, reference

Shape = tuple[tuple[int, int, int, int], bool]
SHAPES = {
    "(16, 12, 1024, 64)": ((16, 12, 1024, 64), False),
    "(2, 16, 4096, 128) causal": ((2, 16, 4096, 128), True),
}
PEERS = ("tv.attention", "SDPA")


def row(shape: Shape, contest: Contest, dtype: torch.dtype, precision: str = "highest") -> Row:
    (batch, heads, length, size), causal = shape
    q, k, v = torch.randn(3, batch, heads, length, size, device="cuda", dtype=dtype)
    contenders = {
        OURS: lambda: attention(q, k, v, causal),
        "tv.attention": lambda: tv.attention(q, k, v, causal=causal),
        "SDPA": lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    }
    with matmul_precision(precision):
        with tv.autotune(progress=False):
            contenders[OURS]()
        contest.enter(contenders)
        with tv.testing.at_matmul_precision():
            inputs = q[-1], k[-1], v[-1]
            judge = judge_by(partial(reference, causal=causal), *inputs, scale=input_scale(inputs))
    flops = 4 * q.numel() * length // (1 + causal)
    return {"flops": flops, **contest.run(lambda out: judge(out[-1]))}


TABLES = {
    "bfloat16": Table("bfloat16", SHAPES, partial(row, dtype=torch.bfloat16)),
    "float32": Table("float32", SHAPES, partial(row, dtype=torch.float32)),
    "TF32": Table("tf32", SHAPES, partial(row, dtype=torch.float32, precision="high")),
}


if __name__ == "__main__":
    sys.exit(main("tutorial_attention", __doc__, TABLES, PEERS))
