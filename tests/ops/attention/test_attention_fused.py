"""The backward's fused pass. Small calls get it only when they ask, as these do."""

import math
import random

import pytest
import torch
from config_checks import assert_choice_compiles_cleanly
from devices import by_device
from ragged import check_packed_training, check_training_with_lengths, integers, offsets_of
from support import HOPPER, captured, check_training, edge_lengths, kernels_launched, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import cases, fused, rules
from torch_vidrial.ops.attention.kernels.backward import gradient_pass
from torch_vidrial.runtime import replay

pytestmark = pytest.mark.emulates(0)


def fusing(test):
    return pytest.mark.kernels(pytest.mark.usefixtures("fused_backward")(test))


def backward_of(*inputs, **options):
    leaves = [x.requires_grad_() for x in inputs]
    out = tv.attention(*leaves, **options)
    d_out = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)


@fusing
def test_jobs_add_in_turn_and_give_the_same_bits(device):
    """With more jobs than blocks, grouped heads, and queries that see no key."""
    batch, heads, rows, runs = by_device(device, (5, 14, 2100, 100), (1, 4, 450, 2))
    inputs = qkv(device, batch, heads, rows, keys=rows - 140, key_heads=heads // 2)
    check_training(*inputs, causal=True, return_lse=True)
    backward = backward_of(*inputs, causal=True)
    first = backward()
    assert all(all(map(torch.equal, first, backward())) for _ in range(runs))


@fusing
@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [(128, 128, torch.bfloat16), (72, 96, torch.float16), (7, 128, torch.bfloat16)],
)
@pytest.mark.gpu_cases(1)
def test_head_sizes(device, size, value_size, dtype):
    check_training(*qkv(device, rows=333, size=size, keys=401, value_size=value_size, dtype=dtype))


@fusing
@pytest.mark.parametrize(("size", "causal"), [(64, True), (128, False)])
def test_lengths_around_every_tile_edge(device, size, causal):
    for rows, keys in edge_lengths(longest=641, random_pairs=20):
        check_training(*qkv(device, 1, 2, rows, size, keys=keys), causal=causal)


@fusing
def test_the_missing_keys_of_the_last_tile_have_no_weight(device):
    """Their scores are zero, and so far above the others that their weights would overflow."""
    q, k, v = qkv(device, rows=200, keys=130)
    assert all(x.isfinite().all() for x in backward_of(q.abs() + 5, -k.abs() - 5, v, causal=True)())


@fusing
@pytest.mark.emulates(0)
def test_a_mask_lets_jobs_skip_tiles(device):
    chance, length = random.Random(0), by_device(device, 4700, 600)
    for density in (0.1, 0.6):
        blocks = torch.rand(2, 2, *[-(-length // 128)] * 2, device=device) < density
        mask = blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :length, :length]
        inputs = qkv(device, 2, 2, length, key_heads=chance.choice([1, 2]))
        check_training(*inputs, mask=mask & (torch.rand(length, device=device) < 0.9))


@fusing
def test_every_feature_together(device):
    options = {"window": (170, 9), "softcap": 5.0, "dropout_p": 0.2, "return_lse": True}
    options |= {name: torch.rand(4, device=device) for name in ("sinks", "alibi_slopes")}
    check_training(*qkv(device, rows=500, size=128, keys=560, key_heads=2), scale=-0.1, **options)


@fusing
def test_a_bias_that_needs_no_gradient(device):
    inputs, bias = qkv(device, rows=300), torch.randn(4, 300, 300, device=device).bfloat16()
    bias[:, :, 128:256] = -math.inf
    torch.manual_seed(0)
    found = backward_of(*inputs, mask=bias)()
    torch.manual_seed(0)
    two_passes = backward_of(*inputs, mask=bias.requires_grad_())()
    torch.testing.assert_close(found, two_passes, rtol=0.02, atol=2e-3)


@fusing
def test_packed_and_padded_sequences(device):
    rows, keys = [0, 301, 1, 64, 130, 7], [9, 359, 77, 129, 130, 0]
    inputs = qkv(device, 1, 4, sum(rows) + 75, 128, keys=sum(keys) + 9, key_heads=2)
    tokens = [x[0].transpose(0, 1).contiguous() for x in inputs]
    offsets = offsets_of(rows, device, 5), offsets_of(keys, device, 2)
    check_packed_training(*tokens, *offsets, causal=True)
    lengths = {"q_lengths": integers(rows, device), "kv_lengths": integers(keys, device)}
    check_training_with_lengths(*qkv(device, 6, 2, 360, 128), causal=True, **lengths)

    leaves, falling = [x.requires_grad_() for x in tokens], integers([0, 200, 100], device)
    out = tv.varlen_attention(*leaves, falling, falling, causal=True)
    assert all(x.isnan().all() for x in torch.autograd.grad(out.sum(), leaves))


@fusing
@pytest.mark.emulates(1)
def test_no_block_waits_for_one_that_is_not_resident(device, monkeypatch):
    """As when another stream holds most of the GPU."""
    backward = backward_of(*qkv(device, 1, 2, by_device(device, 40000, 1100)), causal=True)
    first = backward()
    monkeypatch.setattr(rules, "persistent_grid", lambda *_: lambda _, gpu: 3 * gpu.multiprocessors)
    replay.forget_all()
    assert all(map(torch.equal, first, backward()))


@pytest.mark.gpu
@pytest.mark.usefixtures("fused_backward")
def test_graphs_on_two_streams_have_scratch_of_their_own():
    def step(inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = tv.attention(*leaves, causal=True)
        return torch.autograd.grad(out, leaves, out)

    calls = [qkv("cuda", 2, 8, rows) for rows in (3000, 3300)]
    graphs = [captured(lambda inputs=inputs: step(inputs)) for inputs in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    for _ in range(30):
        found = []
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                found.append(graph())
    torch.cuda.synchronize()
    for inputs, gradients in zip(calls, found, strict=True):
        assert all(map(torch.equal, gradients, step(inputs)))


@pytest.mark.gpu
def test_long_calls_fuse_unasked():
    if not jit.target_of(0).hopper:
        pytest.skip("the rule is Hopper's")
    inputs = qkv("cuda", 1, 16, 8192, 128)
    launched = kernels_launched(backward_of(*inputs))
    assert launched == ["vidrial_attention_deltas", "vidrial_attention_gradients"]


@pytest.mark.parametrize(
    ("case", "asked", "fuses"),
    [
        ({}, "", True),
        ({"causal": True, "head_size": 64}, "", True),
        ({}, "two_pass", False),
        ({"length": 512}, "", False),
        ({"length": 512}, "fused", True),
        ({"head_size": 96}, "", False),
        ({"mask": "padding"}, "", False),
        ({"batch": 1, "heads": 2}, "", False),
        ({"causal": True, "window": 128}, "", False),
        ({"length": 1 << 20}, "", False),
        ({"head_size": 256}, "fused", False),
    ],
    ids=str,
)
def test_which_calls_fuse(monkeypatch, case, asked, fuses):
    monkeypatch.setenv("TORCH_VIDRIAL_BACKWARD", asked)
    p = cases.example("meta", **{"length": 8192} | case)
    assert fused.is_preferred(p, p.k.shape[1], HOPPER) == fuses


def test_causal_calls_at_head_size_128_fuse_only_with_fast_memory():
    p = cases.example("meta", length=8192, causal=True)
    for model, fuses in ("NVIDIA H200", True), ("NVIDIA H100 80GB HBM3", False):
        assert fused.is_preferred(p, 16, jit.target_named("sm_90", model)) == fuses


def test_an_unknown_form_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_VIDRIAL_BACKWARD", "fast")
    with pytest.raises(ValueError, match="must be fused or two_pass, not 'fast'"):
        fused.is_preferred(cases.example("meta"), 16, HOPPER)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "case", [{}, {"causal": True}, {"causal": True, "window": 2048}, {"alibi": True}], ids=str
)
def test_the_configs_that_run_unasked_compile_cleanly(size, case):
    assert_choice_compiles_cleanly(gradient_pass.definition, head_size=size, of="qkv", **case)
