"""What attention costs besides its kernel: compiling, host time and memory."""

import functools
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
from peers import CONTENDERS, OURS, Attention, Problem
from workloads import peak_bytes

import torch_vidrial as tv
from torch_vidrial.ops.attention.cases import example


def _compiling() -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TORCH_VIDRIAL_CACHE=cache),
    ):
        q, k, v, *_ = example("cuda", batch=1, length=16384)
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


def _train(attention: Attention, *inputs: torch.Tensor) -> None:
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.autograd.grad(attention(*leaves), leaves, inputs[0])


def _host_time(
    name: str, ours: Callable[[], object], theirs: Callable[[], object]
) -> dict[str, float]:
    def microseconds(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):  # too few to fill the stream's queue, so the host never waits
            call()
        return (time.perf_counter() - start) * 1e6 / 200

    rounds = [[microseconds(call) for call in (ours, theirs)] for _ in range(21)]
    names = f"host time of {name}, us", f"PyTorch's host time of {name}, us"
    return dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _host_time_of_sdpa(name: str, call: Callable[..., object]) -> dict[str, float]:
    q, k, v, *_ = example("cuda", batch=1, heads=2, length=64)
    both = tv.scaled_dot_product_attention, F.scaled_dot_product_attention
    causal = (functools.partial(attention, is_causal=True) for attention in both)
    return _host_time(name, *(functools.partial(call, each, q, k, v) for each in causal))


def _host_time_with_live_sizes() -> dict[str, float]:
    """PyTorch gets tensors of just the live size."""
    q, k, v, *_ = example("cuda", batch=1, heads=32, key_heads=8, length=1, keys=512)
    a, b = (q.new_ones(shape) for shape in ((64, 2048), (2048, 128)))
    keys, depth = torch.tensor([512], device="cuda"), torch.tensor(2048, device="cuda")
    return _host_time(
        "decode",
        lambda: tv.attention(q, k, v, kv_lengths=keys),
        lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    ) | _host_time("a split product", lambda: tv.matmul(a, b, k=depth), lambda: a @ b)


def _training_memory() -> dict[str, float]:
    found = {}
    for length in (8192, 131072):
        q, k, v, *_ = example("cuda", batch=1, length=length)
        for name in (OURS, "FlashAttention-2"):
            attention = CONTENDERS[name](Problem(q, k, True, None, 0.0))
            peak = peak_bytes(functools.partial(_train, attention, q, k, v))
            found[f"{name}'s KiB a token at length {length}"] = peak / length / 1024
    return found


def of_forward() -> dict[str, float]:
    """Call it before any other attention, or the first call is not a first."""
    found = _compiling()
    found |= _host_time_of_sdpa("a forward", lambda attention, *inputs: attention(*inputs))
    found |= _host_time_with_live_sizes()
    q, k, v, *_ = example("cuda", batch=1, length=16384)
    peak = peak_bytes(lambda: tv.scaled_dot_product_attention(q, k, v, is_causal=True))
    return found | {"bytes beyond the output": peak - q.nbytes}


def of_training() -> dict[str, float]:
    return _host_time_of_sdpa("training", _train) | _training_memory()
