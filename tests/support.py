import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_vidrial as tv
from torch_vidrial import jit

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "tests/kernels"
HOPPER = jit.target_named("sm_90")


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
    rows, keys = q.shape[-2], k.shape[-2]
    return torch.ones(rows, keys, dtype=torch.bool, device=q.device).tril(keys - rows)


def kernels_launched(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
