"""What attention costs besides its kernel: compiling, host time and memory."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import torch_vidrial as tv
from torch_vidrial.ops.attention.cases import example


def _compiling() -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TORCH_VIDRIAL_CACHE=cache),
    ):
        q, k, v, _ = example("cuda", batch=1, length=16384)
        torch.cuda.synchronize()
        start = time.perf_counter()
        tv.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.cuda.synchronize()
        first_call = time.perf_counter() - start
        for length in random.Random(0).sample(range(1, 16384), 100):
            x = q[:, :, :length]
            tv.scaled_dot_product_attention(x, x, x, is_causal=True)
        kernels = len(list(Path(cache).rglob("*.zip")))
    return {"first call, s": first_call, "kernels for 100 lengths": kernels}


def _host_time() -> dict[str, float]:
    q, k, v, _ = example("cuda", batch=1, heads=2, length=64)

    def microseconds(attention: Callable[..., torch.Tensor]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):  # too few to fill the stream's queue, so the host never waits
            attention(q, k, v, is_causal=True)
        return (time.perf_counter() - start) * 1e6 / 200

    both = tv.scaled_dot_product_attention, F.scaled_dot_product_attention
    rounds = [[microseconds(attention) for attention in both] for _ in range(21)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return {"host time, us": ours, "PyTorch's host time, us": theirs}


def _memory() -> dict[str, float]:
    q, k, v, _ = example("cuda", batch=1, length=16384)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = tv.scaled_dot_product_attention(q, k, v, is_causal=True)
    return {"bytes beyond the output": torch.cuda.max_memory_allocated() - before - out.nbytes}


def measure() -> dict[str, float]:
    """Call it before any other attention, or the first call is not a first."""
    return _compiling() | _host_time() | _memory()
