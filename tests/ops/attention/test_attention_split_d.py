"""Heads over 256, and float32: the calls that take the Split-D main loop."""

import functools
import itertools
import math

import mods
import pytest
import torch
from config_checks import planned, ragged_shape
from devices import by_device, gpu_of
from ragged import (
    assert_right,
    check_packed_training,
    check_training_with_lengths,
    filled_past,
    integers,
    paged,
)
from support import (
    HOPPER,
    LAYOUTS,
    assert_attention,
    assert_trains_alike,
    bottom_right,
    captured,
    check_training,
    peak_bytes,
    plain_attention,
    qkv,
    results_and_gradients,
)
from test_attention_packed import ragged_call

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import configs, rules, split_d, split_operand
from torch_vidrial.ops.attention.kernels.backward import gradient_pass
from torch_vidrial.ops.attention.kernels.forward import forward

WIDE = {"size": 576, "value_size": 512}
FLOAT32 = {"size": 64, "dtype": torch.float32}
both_kinds = pytest.mark.parametrize("heads", [FLOAT32, WIDE], ids=["float32", "wide"])


def inputs(device, **heads):
    """With more jobs than blocks, and an edge in every tile."""
    batch, rows, keys = by_device(device, (9, 530, 461), (2, 150, 141))
    return qkv(device, batch, 4, rows, keys=keys, key_heads=2, **heads)


@pytest.mark.parametrize(
    "heads",
    [
        WIDE,
        {"size": 512},
        {"size": 300, "value_size": 65, "dtype": torch.float16},
        {"size": 64, "value_size": 320},
    ],
    ids=str,
)
@pytest.mark.gpu_cases(2)
@pytest.mark.emulates(0)
def test_wide_heads_train(device, heads):
    check_training(*inputs(device, **heads), causal=True, return_lse=True)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (256, 200), (7, 21)])
@pytest.mark.gpu_cases(3)
def test_float32_trains(device, size, value_size):
    tensors = inputs(device, size=size, value_size=value_size, dtype=torch.float32)
    check_training(*tensors, causal=True, return_lse=True)


@both_kinds
@pytest.mark.emulates(0)
def test_every_dense_variant_together(device, heads):
    q, k, v = inputs(device, **heads)
    bias = torch.randn(1, 4, q.shape[2], k.shape[2], device=device).to(q.dtype)
    slopes, sinks = torch.rand(2, 4, device=device)
    options = {"window": (200, 9), "softcap": 5.0, "dropout_p": 0.2, "alibi_slopes": slopes / 8}
    check_training(q, k, v, mask=bias, sinks=sinks, **options)


@both_kinds
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(1)
def test_packed_sequences(device, heads):
    check_packed_training(*ragged_call(device, **heads), causal=True, return_lse=True)


@both_kinds
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(1)
def test_traced_functions(device, heads):
    score_mod, mask_mod, learned = mods.variants(4, 150, device)["all"]
    mods.check_training(*qkv(device, **heads), score_mod, mask_mod, **learned)


@both_kinds
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.emulates(0)
def test_one_graph_serves_every_length_of_a_cache(device, heads, page_size):
    q, k, v = qkv(device, 3, 4, 70, keys=208, key_heads=2, **heads)
    lengths = integers([1, 1, 1], device)
    spoiled = [filled_past(x, integers([208, 129, 64], device), math.nan) for x in (k, v)]
    *cache, table = paged(*spoiled, page_size) if page_size else (*spoiled, None)
    options = {"causal": True, "kv_lengths": lengths}
    run = captured(lambda: tv.attention(q, *cache, page_table=table, **options))
    for live in [208, 129, 0], [63, 65, 64]:
        lengths.copy_(integers(live, device))
        assert_right(run(), q, k, v, **options)


@pytest.mark.emulates(0)
def test_float32_trains_with_lengths(device):
    q, k, v = qkv(device, 3, 4, 150, key_heads=2, **FLOAT32)
    rows, keys = integers([[150, 0, 65], [64, 150, 129]], device)
    check_training_with_lengths(q, k, v, causal=True, q_lengths=rows, kv_lengths=keys)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.emulates(0)
def test_float32_in_any_layout(device, layout):
    q, k, v = map(LAYOUTS[layout], qkv(device, **FLOAT32))
    for _ in range(2):  # the second is replayed
        check_training(q, k, v, causal=True)


@pytest.mark.gpu
def test_broadcast_keys_are_split_once():
    q, k, v = qkv("cuda", 1, 1, 20, keys=4096, **FLOAT32)
    q, k, v = q.repeat(50, 4, 1, 1), k.expand(50, 4, -1, -1), v.expand(50, 4, -1, -1)
    assert peak_bytes(lambda: tv.attention(q, k, v, causal=True)) < 8 << 20


@pytest.mark.kernels
@pytest.mark.not_emulated
def test_a_long_float32_sum_does_not_drift(device):
    """The tensor cores truncate, which values of one sign show."""
    q, k, v = qkv(device, 1, 1, 100, keys=200_000, **FLOAT32)
    q, v = q / 4, v.abs() + 4
    assert_attention(tv.attention(q, k, v, causal=True), q, k, v, bottom_right(q, k))


@pytest.mark.emulates(0)
def test_float32_keeps_its_range_and_its_infinities(device):
    q, k, v = qkv(device, **FLOAT32)
    q, k, v = q * 2.0**-100, k * 2.0**100, v * 2.0**110
    v[0, 0, 0, 3] = math.inf
    expected = plain_attention(q.double(), k.double(), v.double(), causal=True).float()
    found = tv.attention(q, k, v, causal=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=2.0**110 * 1e-5)


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_tf32_is_used_only_while_it_is_allowed(device, matmul_precision):
    tensors = dict(zip("qkv", inputs(device, **FLOAT32), strict=True))
    ours, formula = (functools.partial(f, causal=True) for f in (tv.attention, plain_attention))
    precise = [results_and_gradients(ours, tensors) for _ in range(2)][-1]  # now it is replayed
    matmul_precision("high")
    with tv.testing.at_matmul_precision():
        plain = results_and_gradients(formula, tensors)
    exact, fast = (
        results_and_gradients(formula, tensors, True),
        results_and_gradients(ours, tensors),
    )
    for name, found in fast.items():
        tv.testing.assert_accurate(found, exact=exact[name], plain=plain[name])
        assert not torch.equal(found, precise[name])
    matmul_precision("highest")
    torch.testing.assert_close(results_and_gradients(ours, tensors), precise, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float32_compiles(device):
    tensors = dict(zip("qkv", inputs(device, **FLOAT32), strict=True))
    ours, formula = (functools.partial(f, causal=True) for f in (tv.attention, plain_attention))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_trains_alike(compiled, formula, **tensors)


def test_three_parts_hold_every_bit():
    x = torch.randn(2, 1, 50, 8) * torch.logspace(-25, 37, 50)[:, None]
    x[0, 0, 0, :3] = torch.tensor([torch.finfo(x.dtype).max, -math.inf, 0])
    parts = split_operand.reference(x, x, 3)[0].unflatten(0, (3, 2))
    assert torch.equal(parts.double().sum(0), x.double())


@pytest.mark.kernels
@pytest.mark.emulates(0)
@pytest.mark.parametrize("of", ["", "q", "k", "v"])
@pytest.mark.parametrize("case", [{"head_size": 512}, {"dtype": torch.float32}], ids=str)
@pytest.mark.gpu_cases(2)
def test_the_defaults_and_a_sweep_s_configs_are_right(device, case, of, some_of):
    kernel, gpu = gradient_pass if of else forward, gpu_of(device)
    case = ragged_shape(device) | case | {"causal": True} | ({"of": of} if of else {})
    example = kernel.definition.example_inputs(device, case)
    spec = kernel.definition.plan(*example).spec
    tunings = rules.heuristic(spec, gpu) + some_of(kernel.definition.tunings(spec, gpu))
    assert tv.testing.check_configs(kernel, *example, tunings=tunings) > 1


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_the_largest_heads_have_a_config_with_every_variant(arch):
    gpu, sizes = jit.target_named(arch), [(torch.bfloat16, 576, 512), (torch.float32, 256, 256)]
    for (dtype, head, value), of in itertools.product(sizes, ["", "qb", "k", "v"]):
        shared = dtype, head, value, True, True, True, True, torch.float32, *[True] * 5
        own = {"parts": 3 if dtype == torch.float32 else 1} | (
            configs.pass_fields(of) if of else {}
        )
        spec = (configs.BackwardSpec if of else configs.ForwardSpec)(*shared, **own)
        assert all(rules.valid(spec, tuning, gpu) for tuning in rules.heuristic(spec, gpu))


@pytest.mark.parametrize("of", ["", "q", "k", "v"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "case",
    [{"head_size": 512}, *({"head_size": n, "dtype": torch.float32} for n in (32, 64, 128))],
    ids=str,
)
@pytest.mark.sampled(1)
def test_the_default_configs_compile_cleanly(case, causal, of):
    kernel = (gradient_pass if of else forward).definition
    spec = planned(kernel, **case, causal=causal, **({"of": of} if of else {})).spec
    tuning = kernel.untuned(spec, HOPPER)
    binary = jit.build(kernel.template.program(HOPPER, spec, tuning))
    assert binary.slowdowns == []
    assert 0 <= split_d.shared_bytes(spec, tuning) - binary.facts["shared_bytes"] < 3072
