"""What a call costs besides its kernel: host time, compiling and memory. Run it for the first."""

import argparse
import contextlib
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from harness.machine import prepare
from ops.attention.peers import CONTENDERS, OURS, Attention, Problem
from ops.attention.workloads import peak_bytes
from ops.causal_conv1d.rows import step_in_pytorch
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_vidrial as tv
from torch_vidrial.ops.attention.kernels.cases import example

_CALLS, _ROUNDS = 100, 15  # too few calls to fill the stream's queue, so the host never waits
_SHORTEST, _LONGEST = 300, 2000


class Case(NamedTuple):
    ours: Callable[..., object]
    theirs: Callable[..., object]
    inputs: Callable[[int], Sequence[Any]]  # for a length
    usual_length: int
    # cuDNN, the default, builds a plan for each new length, which takes milliseconds.
    for_new_lengths: SDPBackend = SDPBackend.FLASH_ATTENTION


def _train(attention: Attention, *inputs: torch.Tensor) -> None:
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.autograd.grad(attention(*leaves), leaves, inputs[0])


def _cases() -> dict[str, Case]:
    def tokens(length: int, batch: int = 1) -> Sequence[Any]:
        return example("cuda", batch=batch, heads=2, length=length)[:3]

    def padded(length: int) -> Sequence[Any]:
        return *tokens(length, 2), torch.ones(2, 1, 1, length, dtype=torch.bool, device="cuda")

    def both(**options: Any) -> list[Any]:
        functions = tv.scaled_dot_product_attention, F.scaled_dot_product_attention
        return [functools.partial(each, **options) for each in functions]

    q, k, v = example("cuda", batch=1, heads=32, key_heads=8, length=1, keys=_LONGEST)[:3]
    a, b = q.new_ones((_LONGEST, 2048)), q.new_ones((2048, 128))
    depth, causal, grouped = (
        torch.tensor(2048, device="cuda"),
        both(is_causal=True),
        both(enable_gqa=True),
    )
    training = [functools.partial(_train, each) for each in causal]

    def cache(length: int) -> Sequence[Any]:
        return q, k[:, :, :length], v[:, :, :length], torch.tensor([length], device="cuda")

    def image(height: int) -> Sequence[Any]:
        return q.new_ones((1, height, 8, 64)).movedim(-1, 1), filters, bias

    def step(batch: int) -> Sequence[Any]:
        return q.new_ones((batch, 64)), q.new_ones((batch, 64, 4)), taps, bias

    filters, taps, bias = q.new_ones((64, 3, 3, 64)).movedim(-1, 1), b[:64, :4], b[0, :64]
    convs = [functools.partial(each, padding=1) for each in (tv.conv2d, F.conv2d)]
    return {
        "forward": Case(causal[0], causal[1], tokens, 64),
        "forward with a padding mask": Case(
            both()[0], both()[1], padded, 64, SDPBackend.EFFICIENT_ATTENTION
        ),
        "forward and backward": Case(training[0], training[1], tokens, 64),
        "the same with grouped heads": Case(
            functools.partial(_train, grouped[0]),
            functools.partial(_train, grouped[1]),
            inputs=lambda n: example("cuda", batch=1, heads=4, key_heads=1, length=n)[:3],
            usual_length=64,
        ),
        "decode": Case(grouped[0], grouped[1], lambda n: cache(n)[:3], 512),
        "decode with `kv_lengths`": Case(
            lambda q, k, v, n: tv.attention(q, k, v, kv_lengths=n),
            lambda q, k, v, n: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
            cache,
            512,
        ),
        "`tv.matmul`": Case(tv.matmul, torch.matmul, lambda m: (a[:m], b), 64),
        "`tv.matmul` with `k`": Case(
            lambda a, b: tv.matmul(a, b, k=depth), lambda a, b: a @ b, lambda m: (a[:m], b), 64
        ),
        "`tv.conv2d`": Case(convs[0], convs[1], image, 64),
        "`tv.conv2d` and its backward": Case(
            functools.partial(_train, convs[0]), functools.partial(_train, convs[1]), image, 64
        ),
        "`tv.causal_conv1d_update`": Case(
            functools.partial(tv.causal_conv1d_update, activation="silu"), step_in_pytorch, step, 64
        ),
    }


def _microseconds(call: Callable[..., object], inputs: Sequence[Sequence[Any]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for each in inputs:
        call(*each)
    return (time.perf_counter() - start) * 1e6 / len(inputs)


def host_times(case: Case, new_lengths: bool) -> list[float]:
    """Ours and PyTorch's, as medians of rounds. The first round compiles, and is left out."""
    lengths = random.Random(0).sample(range(_SHORTEST, _LONGEST), _CALLS * (1 + _ROUNDS))
    rounds = []
    with sdpa_kernel(case.for_new_lengths) if new_lengths else contextlib.nullcontext():
        for start in range(0, len(lengths), _CALLS):
            inputs = [case.inputs(case.usual_length)] * _CALLS
            if new_lengths:
                inputs = [case.inputs(n) for n in lengths[start : start + _CALLS]]
            rounds.append([_microseconds(call, inputs) for call in (case.ours, case.theirs)])
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def of_forward() -> dict[str, float]:
    """Call it before any other attention, or the first call is not a first."""
    q, k, v = example("cuda", batch=1, length=16384)[:3]
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TORCH_VIDRIAL_CACHE=cache),
    ):
        attend = functools.partial(tv.scaled_dot_product_attention, is_causal=True)
        first_call = _microseconds(attend, [(q, k, v)]) / 1e6
        for length in random.Random(0).sample(range(1, 16384), 100):
            attend(q[:, :, :length], k[:, :, :length], v[:, :, :length])
        kernels = len(list(Path(cache).rglob("*.zip")))
    return {
        "first call, s": first_call,
        "kernels for 100 lengths": kernels,
        "bytes beyond the output": peak_bytes(lambda: attend(q, k, v)) - q.nbytes,
    }


def of_training() -> dict[str, float]:
    found = {}
    for length in (8192, 131072):
        q, k, v = example("cuda", batch=1, length=length)[:3]
        for name in (OURS, "FlashAttention-2"):
            attention = CONTENDERS[name](Problem(q, k, True, None, 0.0))
            peak = peak_bytes(functools.partial(_train, attention, q, k, v))
            found[f"{name}'s KiB a token at length {length}"] = peak / length / 1024
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    print(prepare(parser, options.out))
    rows = [
        (name, *host_times(case, False), *host_times(case, True))
        for name, case in _cases().items()
        if options.only in name
    ]
    headers = ["host time, us", "ours", "PyTorch", "ours, new lengths", "PyTorch, new lengths"]
    print(table := tabulate(rows, headers, "github", floatfmt=".1f"))
    (options.out / "overheads.md").write_text(table)


if __name__ == "__main__":
    main()
