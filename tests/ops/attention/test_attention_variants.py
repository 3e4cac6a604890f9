"""Window, softcap, sinks and ALiBi, and seeded property tests over every pair of features."""

import itertools
import math
import random

import pytest
import torch
from devices import on_kernels
from support import (
    LAYOUTS,
    assert_trains_alike,
    check_training,
    kernels_launched,
    plain_attention,
    qkv,
    results_and_gradients,
)

import torch_vidrial as tv

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    "window", [(0, 0), (1, 0), (63, 64), (200, 0), (130, None), (None, 70), (2**40, 2**40)]
)
@pytest.mark.emulates(0)
def test_windows(device, window):
    for rows, keys in [(500, 500), (100, 700), (700, 100)]:
        check_training(*qkv(device, 1, 2, rows, keys=keys), window=window, return_lse=True)


@pytest.mark.emulates(0)
def test_causal_closes_the_right_side_of_a_window(device):
    check_training(*qkv(device, rows=300), window=(40, 40), causal=True)


@pytest.mark.kernels
def test_keys_outside_a_window_are_never_loaded(device):
    q, k, v = qkv(device, rows=128, keys=2048)
    clean = tv.attention(q, k, v, window=(100, 0))
    k[:, :, :1536] = v[:, :, :1536] = math.nan
    assert torch.equal(tv.attention(q, k, v, window=(100, 0)), clean)


@pytest.mark.parametrize("softcap", [0.5, 5.0, 50.0, 1e6])
@pytest.mark.emulates(0)
def test_softcap(device, softcap):
    q, k, v = qkv(device, rows=300)
    for scale in (None, 0.6, -0.3, 0.0):
        check_training(q, k, v, softcap=softcap, scale=scale, return_lse=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "keys"), [(300, 300), (300, 100), (5, 0)])
@pytest.mark.emulates(0)
def test_sinks(device, rows, keys, dtype):
    sinks = torch.tensor([-math.inf, -200, 0, 3, 5, 200], device=device, dtype=dtype)
    inputs = qkv(device, heads=6, rows=rows, keys=keys, key_heads=2)
    check_training(*inputs, sinks=sinks, causal=True, return_lse=True)


@pytest.mark.emulates(0)
def test_a_sink_takes_a_row_of_finite_minus_infinities(device):
    mask = torch.zeros(150, 150, device=device, dtype=torch.bfloat16)
    mask[5] = torch.finfo(mask.dtype).min
    sinks = torch.randn(4, device=device)
    found = check_training(*qkv(device), mask=mask, sinks=sinks, return_lse=True)
    assert not found["out"][:, :, 5].any()


@pytest.mark.emulates(2)
def test_alibi_in_decode(device):
    q, k, v = qkv(device, 3, 6, 3, keys=700, key_heads=2)
    slopes, lengths = torch.rand(3, 6, device=device) / 4, [700, 2, 333]
    options = {"kv_lengths": torch.tensor(lengths, device=device), "alibi_slopes": slopes}
    out = tv.attention(q, k, v, **options)
    for i, n in enumerate(lengths):
        own = q[i, None], k[i, None, :, :n], v[i, None, :, :n]
        exact = plain_attention(*(x.double() for x in own), alibi_slopes=slopes[i])
        plain = plain_attention(*own, alibi_slopes=slopes[i])
        tv.testing.assert_accurate(out[i, None], exact=exact, plain=plain, inputs=[v])
    if on_kernels(device):
        assert "decode" in kernels_launched(lambda: tv.attention(q, k, v, **options))[-1]


@pytest.mark.emulates(0)
@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi_in_packed_sequences(device, shape):
    slopes, rows, keys = torch.rand(shape, device=device) / 4, [90, 60], [40, 200]
    offsets = [torch.tensor([0, a, a + b], device=device) for a, b in (rows, keys)]

    def ours(q, k, v):
        packed = (x[0].transpose(0, 1) for x in (q, k, v))
        return tv.varlen_attention(*packed, *offsets, alibi_slopes=slopes).transpose(0, 1)[None]

    def formula(q, k, v):
        parts = zip(
            q.split(rows, 2), k.split(keys, 2), v.split(keys, 2), slopes.expand(2, 4), strict=True
        )
        return torch.cat([plain_attention(*x, alibi_slopes=own) for *x, own in parts], 2)

    assert_trains_alike(ours, formula, **dict(zip("qkv", qkv(device, 1, keys=240), strict=True)))


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 4)])
def test_vmap_over_slopes(shape):
    inputs, slopes = qkv("cpu", rows=9, dtype=torch.float64), torch.rand(shape)
    found = torch.vmap(lambda x: tv.attention(*inputs, alibi_slopes=x))(slopes)
    expected = torch.stack([plain_attention(*inputs, alibi_slopes=x) for x in slopes])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "slopes",
    [torch.ones(3), torch.ones(3, 4), torch.ones(4).half(), torch.ones(4, requires_grad=True), 0.5],
)
def test_bad_slopes_are_named(slopes):
    with pytest.raises((TypeError, ValueError), match="alibi_slopes"):
        tv.attention(*qkv("cpu"), alibi_slopes=slopes)


def draw(name, chance, shape, device, dtype=torch.bfloat16):
    def broadcast_randn():
        return torch.randn([chance.choice([1, n, n]) for n in shape], device=device)

    return {
        "causal": lambda: {"causal": True},
        "window": lambda: {"window": (chance.randrange(300), chance.randrange(300))},
        "mask": lambda: {"mask": broadcast_randn() > chance.choice([-3, 0, 2])},
        "bias": lambda: {"mask": broadcast_randn().to(dtype)},
        "softcap": lambda: {"softcap": chance.choice([1.0, 20.0])},
        "sinks": lambda: {"sinks": 3 * torch.randn(shape[1], device=device)},
        "alibi": lambda: {
            "alibi_slopes": torch.rand(shape[chance.randrange(2) : 2], device=device) / 8
        },
        "dropout": lambda: {"dropout_p": chance.choice([0.1, 0.5])},
    }[name]()


# Every pair of features that can meet does so in one of these. Each is three kernels to compile.
COMBINATIONS = [
    (64, ("causal", "window", "mask", "softcap", "sinks", "dropout", "alibi")),
    (64, ("causal", "window", "bias", "softcap", "sinks", "dropout", "alibi")),
    (128, ("causal", "window", "softcap", "sinks")),
    (256, ("causal", "window", "mask", "softcap")),
    (72, ("bias", "dropout")),
]


def test_the_combinations_cover_every_pair():
    features = {name for _, names in COMBINATIONS for name in names}
    met = {frozenset(p) for _, names in COMBINATIONS for p in itertools.combinations(names, 2)}
    assert set(map(frozenset, itertools.combinations(features, 2))) - met == {
        frozenset({"mask", "bias"})
    }


def check_random_call(device, size, features, seed, dtype=torch.bfloat16):
    print("seed", seed)
    chance = random.Random(seed)
    torch.manual_seed(seed)
    batch, key_heads, group = (chance.randint(1, 3) for _ in range(3))
    rows, keys = (
        chance.choice([chance.randint(20, 70), chance.randint(70, 600)]) for _ in range(2)
    )
    heads = key_heads * group
    inputs = qkv(device, batch, heads, rows, size, keys=keys, key_heads=key_heads, dtype=dtype)
    layouts = [name for name in LAYOUTS if not name.startswith(("one", "overlapping"))]
    inputs = [LAYOUTS[chance.choice(layouts)](x) for x in inputs]
    options = {"return_lse": chance.random() < 0.5}
    for name in features:
        options |= draw(name, chance, (batch, heads, rows, keys), device, dtype)
    check_training(*inputs, **options)


@pytest.mark.parametrize(("size", "features"), COMBINATIONS)
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(1)
def test_random_shapes_strides_and_features(device, size, features):
    for seed in range(25 if device == "cuda" else 3):
        check_random_call(device, size, features, seed)


@pytest.mark.parametrize(("size", "features"), COMBINATIONS[:2])
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(1)
def test_every_feature_in_float16(device, size, features):
    for seed in range(8 if device == "cuda" else 3):
        check_random_call(device, size, features, seed, torch.float16)


@gpu
@pytest.mark.parametrize(("size", "features"), COMBINATIONS[:3])
def test_repeats_give_the_same_bits(size, features):
    tensors = dict(zip("qkv", qkv("cuda", 5, 14, 900, size, key_heads=7), strict=True))
    options = {}
    for name in features:
        options |= draw(name, random.Random(0), (5, 14, 900, 900), "cuda")
    if "bias" in features:  # with no broadcasting, nothing is added in any order
        tensors["mask"] = options.pop("mask").expand(5, 14, 900, 900).clone()

    def run():
        return results_and_gradients(lambda **x: tv.attention(**x, **options), tensors)

    first = run()
    for _ in range(50):
        assert all(torch.equal(x, first[name]) for name, x in run().items())
