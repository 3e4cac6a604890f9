"""Race our attention against PyTorch's on this GPU, and route calls by the result."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

from torch_vidrial import _torch_compat, jit
from torch_vidrial.cli import naming
from torch_vidrial.integrations import standings
from torch_vidrial.ops.attention.kernels import cases, configs
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.attention.sdpa import scaled_dot_product_attention
from torch_vidrial.tuning import selection
from torch_vidrial.tuning.timing import Race

Case = dict[str, Any]
_ROUNDS, _NEW_LENGTHS = 9, 16
_CONTENDERS = {"ours": scaled_dot_product_attention, "PyTorch": _torch_compat.sdpa}


def _cases(work: str, head_size: int) -> list[Case]:
    """A short one and a long one."""
    masked = work.startswith("masked")
    shared: Case = {"head_size": head_size, "mask": "padding" if masked else None}
    if work.startswith("float32"):
        shared |= {
            "dtype": torch.float32,
            "heads": 8,
            "key_heads": 8,
        }  # PyTorch copies grouped ones
    if head_size > 256:
        shared["heads"] = 2
    if work.endswith("decode"):
        return [shared | {"batch": 2, "keys": 1024}, shared | {"batch": 16, "keys": 8192}]
    long = {"batch": 4, "length": 4096, "causal": not masked}
    return [shared | {"batch": 32, "length": 512}, shared | long]


def _programs(work: str, case: Case, gpu: jit.Target) -> Iterator[jit.Program]:
    calls = [("attention_decode" if work.endswith("decode") else "attention", case)]
    if work.endswith("training"):
        size, dtype = case["head_size"], case.get("dtype", torch.bfloat16)
        passes = "q", *configs.key_passes(size, size, dtype)
        calls += [("attention_backward", case | {"of": of}) for of in passes]
    for name, own in calls:
        kernel = naming.load_kernel(name)
        call = naming.planned_call(kernel, own)
        yield kernel.template.program(gpu, call.spec, selection.choose(kernel, call, gpu).tuning)


def _step(sdpa: Callable[..., Tensor], p: Params, training: bool) -> None:
    q, k, v = (x.detach().requires_grad_(training) for x in (p.q, p.k, p.v))
    causal = p.causal and q.shape[2] > 1
    out = sdpa(q, k, v, p.mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    if training:
        torch.autograd.grad(out, (q, k, v), p.q)


def _with_a_growing_cache(sdpa: Callable[..., Tensor], p: Params) -> float:
    """No graph can replay that, so the host's time counts. cuDNN plans anew for each length."""
    ends = range(p.k.shape[2] - _NEW_LENGTHS, p.k.shape[2] + 1)
    seconds = []
    for step in [p._replace(k=p.k[:, :, :end], v=p.v[:, :, :end]) for end in ends]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        _step(sdpa, step, training=False)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)


def _microseconds(work: str, case: Case) -> tuple[float, float]:
    """Ours, and PyTorch's."""
    p = (cases.decode_example if work.endswith("decode") else cases.example)("cuda", **case)
    if work == "decode":
        ours, theirs = (_with_a_growing_cache(sdpa, p) for sdpa in _CONTENDERS.values())
        return ours, theirs
    race: Race[str] = Race()
    for name, sdpa in _CONTENDERS.items():
        race.enter(name, partial(_step, sdpa, p, work.endswith("training")))
    times = race.run(list(_CONTENDERS), _ROUNDS)
    return times["ours"], times["PyTorch"]


def _gpu() -> jit.Target:
    if not torch.cuda.is_available():
        raise naming.UsageError("compare needs a GPU, and none is visible")
    device = torch.cuda.current_device()
    if reason := naming.BUILT_IN["attention"].device_gap(device):
        raise naming.UsageError(f"there is nothing to compare: {reason}")
    return jit.target_of(device)


def _compile(races: dict[tuple[str, int], list[Case]], gpu: jit.Target) -> None:
    every = (
        x for (work, _), own in races.items() for case in own for x in _programs(work, case, gpu)
    )
    programs = list({x.key(): x for x in every}.values())
    for binary in tqdm(jit.build_many(programs), total=len(programs), unit="kernel", disable=None):
        if isinstance(binary, jit.CompileError):
            raise binary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    gpu = _gpu()
    races = {
        (w, size): _cases(w, size) for w, size in standings.races(False) + standings.races(True)
    }
    _compile(races, gpu)
    lines, wins = [], {}
    for (work, size), own in races.items():
        speedups = [theirs / ours for ours, theirs in (_microseconds(work, x) for x in own)]
        won = wins[standings.kind(work, size)] = statistics.geometric_mean(speedups) >= 1
        lines.append([work, size, *speedups, "vidrial" if won else "PyTorch"])
    setting = f"on {gpu.model}, in bfloat16 unless stated"
    print(f"Times as fast as PyTorch {torch.__version__}, {setting}:\n")
    print(tabulate(lines, ["work", "head size", "short", "long", "will run on"], floatfmt=".2f"))
    standings.save(gpu, wins)
    print(f"\ntv.patch_sdpa() and transformers follow this while {standings.path_of(gpu)} exists.")
    return 0
