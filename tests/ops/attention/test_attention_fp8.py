"""Attention with precision="fp8"."""

import math

import pytest
import torch
from config_checks import planned
from devices import by_device, gpu_of, on_kernels
from ragged import filled_past, integers, offsets_of, plain_packed, plain_with_lengths
from support import HOPPER, captured, kernels_launched, plain_attention, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import fp8
from torch_vidrial.runtime import replay

# A weight has 3.2% of noise, a value 2.6%, and a score about 1%.
NOISE = 0.045
on_hopper = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.emulated("sm_90")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
# One kernel serves every test that passes all of these.
EVERYTHING = {"causal": True, "window": (200, None), "precision": "fp8", "return_lse": True}


@pytest.fixture
def always(monkeypatch, device):
    if on_kernels(device) and not gpu_of(device).generation.has_wgmma:
        pytest.skip("only Hopper has FP8 attention")
    monkeypatch.setenv("TORCH_VIDRIAL_ALWAYS_FP8", "1")
    replay.forget_all()
    yield
    replay.forget_all()


def error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


def exactly(formula, *tensors, precision=None, **options):
    return formula(*(x.double() for x in tensors), **options)


def per_tensor(q, k, v):
    def rounded(x):
        scale = x.abs().max() / 448
        return (x / scale).to(torch.float8_e4m3fn).double() * scale

    scores = rounded(q.double()) @ rounded(k.double()).mT / math.sqrt(q.shape[3])
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return rounded(weights) @ rounded(v.double()) / weights.sum(-1, keepdim=True)


def assert_close(found, exact):
    (out, lse), (right, right_lse) = found, exact
    assert 0.01 < error(out, right) < NOISE
    assert ((out - right).norm(dim=-1) <= 3 * NOISE * right.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), right_lse, rtol=0, atol=0.06)


@on_hopper
@pytest.mark.parametrize(
    ("of_queries", "of_keys", "offset"),
    [([3, 70], [3, 70], 0), ([], [3, 70], 0), ([9, 100], [3, 70], 0), ([], [], 6)],
    ids=["shared outliers", "outliers in keys", "different outliers", "offset keys"],
)
@pytest.mark.emulates(None)
def test_it_has_half_the_error_of_one_scale_a_tensor(device, always, of_queries, of_keys, offset):
    q, k, v = qkv(device, 1, 2, 200, 128, keys=600)
    q[..., of_queries] *= 12
    k[..., of_keys] *= 12
    k += offset * torch.randn(128, device=device)
    exact = exactly(plain_attention, q, k, v)
    found = tv.attention(q, k, v, precision="fp8")
    assert found.dtype == q.dtype
    assert error(found, exact) < error(per_tensor(q, k, v), exact) / 2


@on_hopper
def test_a_few_huge_keys_spoil_only_their_own_block(device, always):
    q, k, v = qkv(device, 1, 1, 64, 128, keys=520)
    k[:, :, 512:] *= 1e4
    q[..., 0], k[:, :, 512:, 0] = 1, -1e7  # so that they have no weight
    assert error(tv.attention(q, k, v, precision="fp8"), exactly(plain_attention, q, k, v)) < NOISE


@on_hopper
def test_a_long_row_of_small_weights_keeps_its_share(device, always):
    """One key has half the weight. The rest are each too small for e4m3 beside it."""
    keys = by_device(device, 1 << 17, 1 << 13)
    q, k, v = (x / 4 for x in qkv(device, 1, 1, 64, 128, keys=keys))
    q[..., 0], k[..., 0], v[..., :-1, :] = 8, 0, v[..., :-1, :] + 1
    k[..., -1, 0] = math.log(keys) * math.sqrt(128) / 8
    assert error(tv.attention(q, k, v, precision="fp8"), exactly(plain_attention, q, k, v)) < NOISE


@on_hopper
@pytest.mark.parametrize("scale", [None, -0.05, 0.0])
@pytest.mark.emulates(None)
def test_lengths_on_the_device(device, always, scale):
    q, k, v = qkv(device, 4, 4, 260, 120, keys=530, key_heads=2, value_size=104)
    rows, keys = integers([260, 3, 0, 129], device), integers([530, 128, 40, 0], device)
    options = {"q_lengths": rows, "kv_lengths": keys, "scale": scale, **EVERYTHING}
    options["sinks"] = torch.randn(4, device=device)
    q, k, v = filled_past(q, rows, math.nan), *(filled_past(x, keys, math.nan) for x in (k + 2, v))
    replay_it = captured(lambda: tv.attention(q, k, v, **options))
    for _ in range(2):
        assert_close(replay_it(), exactly(plain_with_lengths, q, k, v, **options))
        keys -= 65


@on_hopper
def test_packed_sequences_are_kept_apart(device, always):
    rows, keys = (
        offsets_of([130, 0, 1, 300, 64], device, 5),
        offsets_of([128, 7, 0, 385, 90], device),
    )
    q, k, v = (x[0].transpose(0, 1) for x in qkv(device, 1, 2, 510, 128, keys=620, key_heads=1))
    options = {"sinks": torch.randn(2, device=device), **EVERYTHING}
    found = tv.varlen_attention(q, k, v, rows, keys, **options)
    assert_close(
        found, exactly(plain_packed, q, k, v, cu_seqlens_q=rows, cu_seqlens_k=keys, **options)
    )

    # The fourth sequence alone, and at any size of its neighbours.
    k[:135] *= 1e4
    v[520:], k[127] = math.inf, math.nan
    again = tv.varlen_attention(q, k, v, rows, keys, **options)[0]
    assert torch.equal(again[136:436], found[0][136:436])
    assert again[134].isnan().all() and again[499].isnan().all()


@on_hopper
@pytest.mark.parametrize("size", [1e-12, 0.05, 1e6])
@pytest.mark.emulates(None)
def test_any_size_of_the_inputs(device, always, size):
    """At the largest, each row has one key that stands out."""
    _, k, v = (x * size for x in qkv(device, 1, 1, 300, 128))
    assert error(tv.attention(k, k, v, precision="fp8"), exactly(plain_attention, k, k, v)) < NOISE


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.gpu
def test_float16_with_rows_of_any_size(device, always):
    q, k, v = qkv(device, 2, 4, 700, 67, key_heads=2, value_size=35, dtype=torch.float16)
    options = {"causal": True, "return_lse": True, "precision": "fp8"}
    assert_close(tv.attention(q, k, v, **options), exactly(plain_attention, q, k, v, **options))


@pytest.mark.gpu
def test_a_long_call_quantises_when_compiled_too():
    q, k, v = qkv("cuda", 1, 8, 8192, 128)
    eager = tv.attention(q, k, v, precision="fp8")
    assert torch.equal(eager, tv.attention(q, k, v)) != gpu_of("cuda").generation.has_wgmma
    compiled = torch.compile(tv.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(q, k, v, precision="fp8"), eager)


def test_a_short_call_runs_in_sixteen_bits(device):
    q, k, v = qkv(device)
    assert torch.equal(tv.attention(q, k, v, precision="fp8"), tv.attention(q, k, v))


@on_hopper
def test_it_is_never_chosen_unasked(device, always):
    q, k, v = qkv(device)
    assert not any("fp8" in name for name in kernels_launched(lambda: tv.attention(q, k, v)))


def test_gradients_and_other_precisions_are_refused():
    q, k, v = qkv("cpu")
    with pytest.raises(NotImplementedError, match='precision="fp8" is forward only'):
        tv.attention(q, k.requires_grad_(), v, precision="fp8")
    with torch.no_grad():
        assert not tv.attention(q, k, v, precision="fp8").requires_grad
    with pytest.raises(ValueError, match="precision must be None or \"fp8\", not 'int8'"):
        tv.attention(q, q, v, precision="int8")


@pytest.mark.parametrize("case", [{}, {"causal": True}, {"causal": True, "packed": True}], ids=str)
@pytest.mark.sampled(1)
def test_default_configs_compile_cleanly(case):
    kernel = fp8.forward.definition
    spec = planned(kernel, **case).spec
    binary = jit.build(kernel.template.program(HOPPER, spec, kernel.untuned(spec, HOPPER)))
    assert binary.slowdowns == []
