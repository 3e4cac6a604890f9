import contextlib
import functools
import gc
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from devices import emulating
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.emulator.launch import EmulatedKernel
from torch_vidrial.jit.call import tensors_in
from torch_vidrial.ops.attention import dropout

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "tests/kernels"
HOPPER = jit.target_named("sm_90")  # unless TORCH_VIDRIAL_RUN_AS is set


def start_python(*arguments, **environment):
    folders = [str(KERNELS), str(ROOT / "examples/kernels"), os.environ.get("PYTHONPATH", "")]
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


def run_python(*arguments, status=0, **environment):
    return output_of(start_python(*arguments, **environment), status)


def qkv(
    device,
    batch=2,
    heads=4,
    rows=150,
    size=64,
    *,
    keys=None,
    key_heads=None,
    value_size=None,
    dtype=torch.bfloat16,
):
    keys, key_heads = rows if keys is None else keys, key_heads or heads
    shapes = (heads, rows, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]


def edge_lengths(longest, random_pairs):
    """Counts of queries and keys around the edges of the tiles."""
    edges = [1, 2, 63, 64, 65, 127, 128, 129, 191, 193, 257, 385, 513, 641, 897]
    edges, choose = [n for n in edges if n <= longest], random.Random(0).choice
    return [(n, n) for n in edges] + [(choose(edges), choose(edges)) for _ in range(random_pairs)]


def math_sdpa(q, k, v, attn_mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, attn_mask, **options)


def assert_attention(out, q, k, v, attn_mask=None, **options):
    """The judge is PyTorch's MATH back end in float64."""
    floating = attn_mask is not None and attn_mask.is_floating_point()
    wide_mask = attn_mask.double() if floating else attn_mask
    exact = math_sdpa(q.double(), k.double(), v.double(), wide_mask, **options)
    plain = math_sdpa(q, k, v, attn_mask, **options)
    assert out.dtype == q.dtype
    tv.testing.assert_accurate(out, exact=exact, plain=plain, inputs=[v])


def check_sdpa(q, k, v, attn_mask=None, **options):
    out = tv.scaled_dot_product_attention(q, k, v, attn_mask, **options)
    assert_attention(out, q, k, v, attn_mask, **options)
    return out


def bottom_right(q, k):
    return visible(q, k, causal=True)


def kernels_launched(run):
    """In the emulator, only ours."""
    if emulating():
        with mock.patch.object(
            EmulatedKernel, "launch", autospec=True, side_effect=EmulatedKernel.launch
        ) as launch:
            run()
        return [call.args[0].name for call in launch.call_args_list]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


def captured(run):
    """A function that replays `run` and returns its result. On the CPU, that is `run` itself."""
    if not torch.cuda.is_available() or not tensors_in(run())[0].is_cuda:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay():
        for x in tensors_in(result):
            x.detach().fill_(math.nan)
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def never_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def peak_bytes(run):
    """As requested: the allocator may hand out larger blocks."""
    # Autograd's thread may hold its last results until it gets other work.
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def visible(q, k, causal=False, window=None):
    rows, keys = q.shape[-2], k.shape[-2]
    left, right = window or (None, None)
    keep = torch.ones(rows, keys, dtype=torch.bool, device=q.device)
    keep = keep if left is None else keep.triu(keys - rows - left)
    keep = keep if right is None else keep.tril(keys - rows + right)
    return keep.tril(keys - rows) if causal else keep


def plain_attention(
    q, k, v, *, causal=False, window=None, mask=None, scale=None, softcap=None, sinks=None,
    dropout_p=0.0, return_lse=False, seeds=None, alibi_slopes=None,
):  # fmt: skip
    """`tv.attention` as the textbook has it, all in the inputs' dtype."""
    (_, heads, rows, size), keys = q.shape, k.shape[2]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (size**-0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        at = torch.arange(keys - rows, keys, device=q.device)[:, None]
        distance = (at - torch.arange(keys, device=q.device)).abs()
        scores = scores - (alibi_slopes[..., None, None].double() * distance).to(q.dtype)
    keep = visible(q, k, causal, window)
    if mask is not None and mask.dtype == torch.bool:
        keep = keep & mask
    elif mask is not None:
        scores = scores + mask
    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks
    sink = sink.view(-1, 1, 1).expand(*scores.shape[:3], 1)
    scores = torch.cat([scores.where(keep, -math.inf), sink.to(scores.dtype)], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1)[..., :-1].masked_fill(empty, 0).to(q.dtype)
    if dropout_p:
        row, key = (torch.arange(n, device=q.device) for n in (rows, keys))
        seeds = dropout.seeds_for(q, dropout_p) if seeds is None else seeds
        stays = dropout.stays(seeds, heads, row[:, None], key, dropout_p)
        weights = weights * stays / (1 - dropout_p)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return (weights @ v, lse) if return_lse else weights @ v


def results_and_gradients(function, tensors, wide=False):
    """Every run starts from one seed, and gets the same gradients for its results."""
    leaves = {
        name: (x.double() if wide else x).detach().requires_grad_() if x.is_floating_point() else x
        for name, x in tensors.items()
    }
    torch.manual_seed(1)
    results = function(**leaves)
    results = dict(
        zip(("out", "lse"), [results] if torch.is_tensor(results) else results, strict=False)
    )
    torch.manual_seed(2)
    upstream = [
        torch.randn(x.shape, device=x.device).bfloat16().to(x.dtype) for x in results.values()
    ]
    leaves = {f"d_{name}": x for name, x in leaves.items() if x.requires_grad}
    gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), upstream)
    return results | dict(zip(leaves, gradients, strict=True))


def assert_trains_alike(ours, formula, **tensors):
    """Holds the results of `ours`, and the gradient of each tensor, to the accuracy bound."""
    actual, plain = (results_and_gradients(f, tensors) for f in (ours, formula))
    exact = results_and_gradients(formula, tensors, wide=True)
    for name in exact:
        # The plain formula finds the sinks' gradient in the inputs' dtype, whatever theirs is.
        found = actual[name].to(tensors["v"].dtype) if name == "d_sinks" else actual[name]
        try:
            inputs = [tensors["v"]]
            tv.testing.assert_accurate(found, exact=exact[name], plain=plain[name], inputs=inputs)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    return actual


def check_training(q, k, v, **options):
    names = [name for name, x in options.items() if torch.is_tensor(x) and name != "alibi_slopes"]
    tensors = {name: options.pop(name) for name in names}
    ours, formula = (functools.partial(f, **options) for f in (tv.attention, plain_attention))
    return assert_trains_alike(ours, formula, q=q, k=k, v=v, **tensors)


def check_sdpa_training(q, k, v, attn_mask=None, **options):
    def ours(q, k, v, mask=None):
        return tv.scaled_dot_product_attention(q, k, v, mask, **options)

    def formula(q, k, v, mask=None):
        # MATH otherwise computes in float32, whatever the inputs' dtype.
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            return math_sdpa(
                q,
                k,
                v,
                mask if mask is None or mask.dtype == torch.bool else mask.to(q.dtype),
                **options,
            )
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)

    mask = {} if attn_mask is None else {"mask": attn_mask}
    return assert_trains_alike(ours, formula, q=q, k=k, v=v, **mask)


LAYOUTS = {
    "heads inside length": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "length first": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "features strided": lambda x: x.mT.contiguous().mT,
    "every other row": lambda x: x.repeat_interleave(2, 2)[:, :, ::2],
    "misaligned start": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "misaligned rows": lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3],
    "one batch": lambda x: x[:1].expand_as(x),
    "one head": lambda x: x[:, :1].expand_as(x),
    "one row": lambda x: x[:, :, :1].expand_as(x),
    "one feature": lambda x: x[..., :1].expand_as(x),
    "overlapping rows": lambda x: x.as_strided(x.shape, (*x.stride()[:2], 8, 1)),
    "lazily negated": torch._neg_view,
}
