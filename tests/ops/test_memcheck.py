"""compute-sanitizer finds no access outside a tensor. It runs this file as a program."""

import os
import shutil
import subprocess
import sys

import pytest
import retention_formula
import torch
from convolutions import channels_last, operands
from ragged import integers, paged
from support import qkv

import torch_vidrial as tv
from torch_vidrial.ops.matmul.fp8.kernels.cases import operand


def trained(function, *inputs, **options):
    out = function(*(x.requires_grad_() if x.is_floating_point() else x for x in inputs), **options)
    out.sum().backward()
    return [out, *(x.grad for x in inputs if x.requires_grad)]


def every_feature():
    options = {"window": (70, 0), "softcap": 5.0, "dropout_p": 0.1}
    options["sinks"] = torch.randn(200, device="cuda")
    options["mask"] = torch.randn(193, 131, device="cuda").bfloat16().requires_grad_()
    return trained(tv.attention, *qkv("cuda", 1, 200, 193, keys=131), **options)


def head_sizes():
    mask = torch.rand(193, 131, device="cuda") > 0.5
    calls = (128, {"mask": mask}), (256, {"causal": True}), (7, {})
    return [
        x
        for size, options in calls
        for x in trained(tv.attention, *qkv("cuda", 1, 3, 193, size, keys=131), **options)
    ]


def ragged():
    q, k, v = qkv("cuda", 3, rows=193, keys=131)
    lengths, offsets = integers([-1, 70, 999], "cuda"), integers([3, 3, 130, 999], "cuda")
    tokens = [x[0].transpose(0, 1).clone() for x in (q, k, v)]
    return [
        *trained(tv.attention, q, k, v, causal=True, q_lengths=lengths, kv_lengths=lengths),
        *trained(tv.varlen_attention, *tokens, offsets, offsets, causal=True),
    ]


def fused_backward():
    os.environ["TORCH_VIDRIAL_BACKWARD"] = "fused"
    inputs = qkv("cuda", 2, 3, 450, 72, keys=331)
    return trained(tv.attention, *inputs, causal=True) + ragged()


def caches():
    q, k, v = qkv("cuda", 3, 4, 90, 128, keys=1001, key_heads=2)
    lengths, mask = integers([0, 5000, 700], "cuda"), torch.rand(1001, device="cuda") > 0.5
    *pools, table = paged(k, v, 16)
    table[2] = integers([-1, 1 << 40, len(pools[0])], "cuda", torch.int64).repeat(21)
    options = {"page_table": table, "kv_lengths": lengths.clamp(max=1001), "causal": True}
    return [
        *(tv.attention(q[:, :, :rows], *pools, **options)[:2] for rows in (3, 90)),
        tv.attention(q[:, :, :3], k, v, kv_lengths=lengths, mask=mask),
    ]


def products():
    results = []
    for m, n, k in (200, 328, 264), (72, 136, 2056):
        a, b = (torch.randn(3, *shape, device="cuda").bfloat16() for shape in ((m, k), (k, n)))
        sizes = integers([-1, 70, 9999], "cuda")
        results.append(tv.matmul(a, b, m=sizes, n=sizes, k=sizes))
    return results


def variations():
    def random(*shape):
        return torch.randn(shape, device="cuda").bfloat16()

    def fused(a, b, residual):
        return tv.matmul(a, b, epilogue=lambda x, i, j: x * residual[0, j] + residual[i, j])

    weight, experts = (tv.nvfp4.quantize(random(*batch, 333, 2096)) for batch in ((), (5,)))
    falling = integers([-1, 70, 3, 199, 9999], "cuda")  # their results are NaN
    trained(tv.grouped_matmul, random(200, 264), random(5, 264, 328), offs=falling)
    return [
        *trained(tv.grouped_matmul, random(200, 264), random(5, 264, 328), offs=falling.sort()[0]),
        tv.matmul(random(3, 2056), random(2056, 1000)),
        *trained(fused, random(200, 264), random(264, 328), random(200, 328)),
        *trained(tv.dual_matmul, random(200, 264), *random(2, 264, 328)),
        *(tv.nvfp4.matmul(random(rows, 2096), *weight) for rows in (3, 300, 9500)),
        tv.nvfp4.grouped_matmul(random(20, 2096), *experts, offs=falling.sort()[0]),
        tv.nvfp4.dequantize(*weight),
    ]


def retention():
    q, k, v, log_g = retention_formula.tokens("cuda", 333)
    state = tv.power_retention_state(2, 2, 64, device="cuda")
    options = {"chunk_size": 128, "return_final_state": True}
    results = retention_formula.trained(tv.power_retention, q, k, v, log_g, state, **options)
    out = tv.power_retention_step(*(x[:, -1:] for x in (q, k, v, log_g)), state=results["state"])
    return [out, *results.values()]


def convolutions():
    results = []
    for channels, stride in (64, 1), (3, 2):
        tensors = operands("cuda", 2, channels, channels, (9, 11)).values()
        results += trained(tv.conv2d, *tensors, stride=stride, padding=1)
    return results


def depthwise():
    results, offsets = [], integers([0, 1, 1, 130, 333], "cuda")
    for layout in channels_last, torch.Tensor.contiguous:
        tensors = operands("cuda", 2, 37, 37, (9, 11), (7, 7), 37, layout=layout).values()
        results += trained(tv.conv2d, *tensors, padding=3, groups=37)
        tensors = operands("cuda", 1, 37, 37, (333,), (4,), 37, layout=layout).values()
        results += trained(tv.causal_conv1d, *tensors, activation="silu", cu_seqlens=offsets)
    return results


def fp8_attention():
    os.environ["TORCH_VIDRIAL_ALWAYS_FP8"] = "1"
    q, k, v = qkv("cuda", 3, 4, 90, 128, keys=1001, key_heads=2)
    options = {"kv_lengths": integers([0, 5000, 700], "cuda"), "causal": True}
    cache = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.ones(2, device="cuda"))
    return [
        tv.attention(q, k, v, precision="fp8", **options),
        *(tv.attention(q[:, :, :rows], *cache, **scales, **options) for rows in (3, 20, 90)),
    ]


def fp8_products():
    results, live = [], integers([-1, 70, 9999], "cuda")
    for rows, scaling in (3, "row"), (170, "block"), (333, "row"):
        a, a_scale = operand("cuda", 3, rows, 1200, scaling=scaling, is_b=False)
        b, b_scale = operand("cuda", 3, 333, 1200, scaling=scaling, is_b=True)
        results += [
            tv.matmul(a, b, a_scale=a_scale, b_scale=b_scale, m=live, n=live, k=live),
            tv.grouped_matmul(a[0], b, a_scale=a_scale[0], b_scale=b_scale, offs=live),
            tv.dual_matmul(a[0], b[0], b[1], a_scale=a_scale[0], b_scale=tuple(b_scale[:2])),
        ]
    return results


PROGRAMS = {
    f.__name__: f
    for f in (
        every_feature,
        ragged,
        caches,
        products,
        retention,
        fused_backward,
        variations,
        head_sizes,
        convolutions,
        depthwise,
        fp8_attention,
        fp8_products,
    )
}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.gpu_cases(5)
def test_memcheck_is_clean(name):
    # Without the caching allocator, each tensor has bounds of its own.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    options = ["--tool", "memcheck", "--error-exitcode", "1", "--kernel-name", "kns=vidrial_"]
    command = ["compute-sanitizer", *options, sys.executable, __file__, name]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0 and "0 errors" in run.stdout, run.stdout + run.stderr
    assert "finite True" in run.stdout


if __name__ == "__main__":
    print("finite", all(x.isfinite().all() for x in PROGRAMS[sys.argv[1]]()))
