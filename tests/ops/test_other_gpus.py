"""The mma.sync generation: its default configs compile and fit on GPUs that are not here."""

import itertools

import pytest
import torch
from config_checks import planned
from support import run_python

from torch_vidrial import jit
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.jit import toolchain
from torch_vidrial.ops.attention.kernels import configs, decode_configs, rules
from torch_vidrial.tuning import selection

ARCHS = ["sm_86", "sm_80", "sm_120", "sm_100", "sm_89"]
# The widest tiles that fit leave a few words on the stack, and are still the fastest.
MOST_SPILLED_BYTES = 128
# The others are Hopper's alone.
PORTABLE = [name for name, kernel in BUILT_IN.items() if not kernel.definition.capabilities]
FP16 = {"dtype": torch.float16}

# Every kernel, main loop and policy, with the largest sizes on the GPUs that have least room.
SAMPLE = [
    ("attention", {"head_size": 256, "mask": "bias"}),
    ("attention", {"head_size": 128, "causal": True, "sinks": True} | FP16),
    ("attention", {"head_size": 256, "page_size": 16}),
    ("attention", {"head_size": 64, "mask": "padding", "dropout_p": 0.1}),
    ("attention", {"head_size": 72, "packed": True, "window": 100, "softcap": 30.0}),
    ("attention_backward", {"head_size": 256, "of": "qb", "mask": "bias", "padded": True}),
    ("attention_backward", {"head_size": 128, "of": "kv", "causal": True}),
    ("attention_backward", {"head_size": 256, "of": "k"} | FP16),
    ("attention_backward", {"head_size": 64, "of": "q"}),
    ("attention_backward", {"head_size": 128, "of": "kv", "packed": True}),
    ("attention_decode", {"head_size": 256, "mask": "padding"}),
    ("attention_decode", {"fp8_cache": True, "page_size": 16}),
    ("attention", {"head_size": 256, "fp8_cache": True, "causal": True}),
    ("attention_deltas", {}),
    ("attention_key_mask", {}),
    ("attention_split_operand", {}),
    ("attention_kvcache", {}),
    ("attention_mask_summary", {}),
    ("matmul", {"column_major_a": True}),
    ("retention_backward", {"head_size": 128, "keys": True} | FP16),
    ("matmul", {"m": 64}),
    ("matmul_dual", {"activation": "gelu", "for_backward": True}),
    ("matmul_dual_gradients", {}),
    ("matmul_grouped", {"along_k": True} | FP16),
    ("matmul_skinny", {"m": 32}),
    ("nvfp4_matmul", {"m": 128} | FP16),
    ("nvfp4_quantize", {}),
    ("nvfp4_dequantize", {}),
    ("retention_far", {"head_size": 128, "backward": True}),
    ("retention_forward", {"deg": 4}),
    ("retention_sums", {"head_size": 128}),
    ("retention_step", {"key_heads": 1}),
    *((f"retention_{name}", {}) for name in ("far", "gates", "operands", "scan")),
    *((f"retention_{name}", {}) for name in ("first_queries", "last_keys")),
    *((f"retention_{name}", {}) for name in ("centers", "repair_forward", "repair_backward")),
    *((f"attention_{name}", {}) for name in ("key_tiles", "mask_mod_blocks")),
    *((f"causal_conv1d_{name}", {}) for name in ("forward", "backward", "reaches", "update")),
    *((f"conv_depthwise{x}", {}) for x in ("", "_input_gradient", "_weight_gradient", "_sums")),
    ("matmul_epilogue_gradients", {}),
    ("nvfp4_matmul", {"m": 16, "dual": True}),
    ("nvfp4_expand", {}),
    ("nvfp4_expanded_matmul", {"experts": 8, "bias": True}),
    ("nvfp4_expanded_matmul", {"dual": True}),
    *((f"conv{name}", {}) for name in ("", "_weight_gradient", "_bias_gradient", "_pack")),
    *((f"matmul_fp8{name}", {}) for name in ("", "_dual", "_grouped")),
]


def assert_fits(name, case, arch):
    kernel, gpu = BUILT_IN[name].definition, jit.target_named(arch)
    call = planned(kernel, **case)
    tuning = selection.choose(kernel, call, gpu).tuning
    binary = jit.build(kernel.template.program(gpu, call.spec, tuning))
    assert binary.facts["shared_bytes"] <= gpu.shared_bytes
    assert binary.registers * binary.facts["threads"] <= 65536
    assert binary.local_bytes <= MOST_SPILLED_BYTES, tuning
    if name in ("attention", "attention_backward"):  # whose grids rely on this estimate
        assert binary.facts["shared_bytes"] <= call.spec.shared_bytes(tuning)


@pytest.mark.parametrize(
    ("name", "case", "arch"),
    [(*sample, arch) for sample, arch in zip(SAMPLE, itertools.cycle(ARCHS))],
    ids=str,
)
@pytest.mark.sampled(2)
def test_a_sample_of_the_default_configs_fits(name, case, arch):
    assert_fits(name, case, arch)


def test_every_architecture_that_nvrtc_knows_is_a_target(request):
    for capability in (n for n in toolchain.current().capabilities if n >= 80):
        arch = f"sm_{capability}"
        assert jit.target_named(arch).arch.removesuffix("a") == arch
        if capability == 110 or request.config.getoption("--every-config"):
            assert_fits("matmul", {}, arch)


def test_the_sample_has_every_kernel():
    assert {name for name, _ in SAMPLE} == set(PORTABLE)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", PORTABLE)
def test_every_default_config_fits(name, arch, request):
    if not request.config.getoption("--every-config"):
        pytest.skip("needs --every-config")
    kernel, gpu = BUILT_IN[name].definition, jit.target_named(arch)
    for case in [*kernel.cases, *(c for n, c in SAMPLE if n == name)]:
        if case.get("of") != "qkv" or kernel.has_config(planned(kernel, **case).spec, gpu):
            assert_fits(name, case, arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_100"])
def test_every_attention_spec_has_a_valid_config(arch):
    gpu, sizes, flags = jit.target_named(arch), (16, 80, 128, 144, 240, 256), (False, True)
    masks = [(False, torch.bool), *((True, t) for t in (torch.bool, torch.float16, torch.float32))]
    for head, value, mask, *policies in itertools.product(sizes, sizes, masks, *[flags] * 3):
        shared = torch.bfloat16, head, value, False, True, False, *mask, *policies
        forward = configs.ForwardSpec(*shared)
        specs = [(rules, forward), (decode_configs, decode_configs.spec_like(forward))]
        for of in ("q", *configs.key_passes(head, value)):
            specs.append((rules, configs.BackwardSpec(*shared, *(x in of for x in "qkv"))))
        for own, spec in specs:
            assert own.valid(spec, own.heuristic(spec, gpu), gpu)


@pytest.mark.parametrize("name", ["sums", "far", "forward", "backward"])
def test_every_retention_spec_has_a_valid_config(name):
    kernel, gpu = BUILT_IN[f"retention_{name}"].definition, jit.target_named("sm_86")
    for size, value_size, flag in itertools.product((32, 64, 128), (32, 64, 128), (False, True)):
        spec = planned(kernel, head_size=size, value_size=value_size, keys=flag, backward=flag).spec
        assert kernel.valid(spec, kernel.untuned(spec, gpu), gpu)


def test_a_gpu_runs_as_another(monkeypatch):
    monkeypatch.setenv("TORCH_VIDRIAL_RUN_AS", "sm_86")
    gpu = jit.target_named("sm_90")
    assert (gpu.hopper, gpu.arch, gpu.shared_bytes) == (False, "sm_90", 99 * 1024)
    monkeypatch.setenv("TORCH_VIDRIAL_RUN_AS", "sm_100")
    assert jit.target_named("sm_89").shared_bytes == 99 * 1024
    for arch, words in ("sm_90", "lacks its instructions"), ("ampere", "RUN_AS names an unknown"):
        monkeypatch.setenv("TORCH_VIDRIAL_RUN_AS", arch)
        with pytest.raises(ValueError, match=words):
            jit.target_named("sm_80")


def test_older_gpus_have_no_kernels():
    turing = jit.Target("Tesla T4", 75, 40, 64 * 1024)
    assert not any(kernel.definition.covers(turing) for kernel in BUILT_IN.values())


@pytest.mark.gpu
@pytest.mark.slow
def test_the_switch_runs_the_other_generation():
    output = run_python("-m", "torch_vidrial", "doctor", TORCH_VIDRIAL_RUN_AS="sm_86")
    assert "runs our attention: correct" in output and "(sm_90a)" not in output
