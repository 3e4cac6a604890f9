"""`flash_attn_with_kvcache`, against a loop over sequences and tokens."""

import functools
import math
from unittest import mock

import flash_formula as formula
import pytest
import torch
from devices import on_kernels
from flash_formula import assert_follows, random
from ragged import integers
from support import captured, kernels_launched, never_synchronising

import torch_vidrial as tv
from torch_vidrial.flash_attn import flash_attn_with_kvcache
from torch_vidrial.ops.kvcache import op, params, reference
from torch_vidrial.ops.kvcache.kernels.append import append

pytestmark = pytest.mark.emulates(0)
CAPACITY, CACHED = 128, [70, 0, 125]
SCORING = "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes"


def call_of(device, rows=3, new=3, cache="plain", pairs=0, size=64, heads=(4, 2), **options):
    """The arguments by name. Whatever the caches do not hold yet is NaN."""
    call = {"q": random(device, 3, rows, heads[0], size), "cache_seqlens": integers(CACHED, device)}
    shape = {"plain": (3, CAPACITY), "paged": (30, 16)}.get(cache, (5, CAPACITY))
    both = torch.full((shape[0], 2, shape[1], heads[1], size), math.nan, device=device).bfloat16()
    call["k_cache"], call["v_cache"] = both.unbind(1)
    if cache == "paged":
        call["block_table"] = torch.randperm(30, device=device)[:24].int().view(3, 8)
    elif cache == "indexed":
        call["cache_batch_idx"] = integers([4, 0, 2], device)
    if new:
        call["k"], call["v"] = random(device, 2, 3, new, heads[1], size)
    if pairs:
        angles = 6 * torch.rand(CAPACITY, pairs, device=device)
        call["rotary_cos"], call["rotary_sin"] = angles.cos().bfloat16(), angles.sin().bfloat16()
    for name, x in options.items():
        call[name] = torch.tensor(x, device=device) if isinstance(x, list) else x
    for b, cached in enumerate(CACHED):
        for name in "k_cache", "v_cache":
            at = places(call, b, padding(call, b), cached)
            call[name][at] = random(device, len(at[0]), heads[1], size)
    return call


def padding(call, b):
    return int(call["cache_leftpad"][b]) if "cache_leftpad" in call else 0


def places(call, b, begin, end):
    j = torch.arange(begin, end, device=call["q"].device)
    if "block_table" in call:
        return call["block_table"][b, j // 16].long(), j % 16
    return torch.full_like(
        j, int(call["cache_batch_idx"][b]) if "cache_batch_idx" in call else b
    ), j


def expected_of(call):
    """The rotated queries, the caches after the append, and each sequence's places in them."""
    q, k_cache, v_cache = (call[name].clone() for name in ("q", "k_cache", "v_cache"))
    new, live = call["k"].shape[1] if "k" in call else 0, []
    advance = call.get("causal", False) or call.get("window_size", (-1, -1)) != (-1, -1)

    def rotated(x, first, step):
        if "rotary_cos" not in call:
            return x
        tables = call["rotary_cos"], call["rotary_sin"], call.get("rotary_interleaved", True)
        return formula.rotated(x, [first + step * i for i in range(len(x))], *tables)

    for b, cached in enumerate(call["cache_seqlens"].tolist()):
        if new:
            at, q[b] = places(call, b, cached, cached + new), rotated(q[b], cached, advance)
            k_cache[at], v_cache[at] = rotated(call["k"][b], cached, 1), call["v"][b]
        live.append(places(call, b, padding(call, b), cached + new))
    return q, k_cache, v_cache, live


def assert_caches(call, k_cache, v_cache):
    ulp = 2**-7 if "rotary_cos" in call else 0
    torch.testing.assert_close(call["k_cache"], k_cache, rtol=ulp, atol=ulp / 1e3, equal_nan=True)
    torch.testing.assert_close(call["v_cache"], v_cache, rtol=0, atol=0, equal_nan=True)


def check(call, run=None):
    (q, k_cache, v_cache, live), cached = expected_of(call), call["cache_seqlens"].clone()
    found = run() if run else flash_attn_with_kvcache(**call, return_softmax_lse=True)

    def plain(q, *caches):
        options = {name: call[name] for name in SCORING if name in call}
        return formula.dense(q, *([x[at] for at in live] for x in caches), **options)

    assert_caches(call, k_cache, v_cache)
    assert_follows(found, plain, q, k_cache, v_cache)
    assert found[0].is_contiguous() and torch.equal(call["cache_seqlens"], cached)


CASES = {
    "rotary": {"pairs": 32, "causal": True, "rotary_interleaved": False},
    "paged": {"cache": "paged", "pairs": 8, "window_size": (20, -1)},
    "indexed": {"cache": "indexed", "pairs": 16, "rows": 2},
    "a larger cache": {"cache": "larger", "rows": 1, "new": 1},
    "no append": {"new": 0, "causal": True},
    "left padding": {"cache_leftpad": [33, 0, 125], "pairs": 32, "causal": True},
    "left padding, indexed": {"cache_leftpad": [70, 0, 9], "cache": "indexed", "new": 0},
    "many queries": {"rows": 40, "causal": True},
    "one split": {"num_splits": 1, "causal": True},
}


@pytest.mark.emulates(2)
@pytest.mark.parametrize("case", CASES)
def test_it_appends_and_attends(device, case):
    check(call_of(device, **CASES[case]))


@pytest.mark.parametrize("layout", ["heads first", "tokens first", "a slice"])
def test_left_padding_in_other_layouts(device, layout):
    relay = {
        "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        "tokens first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        "a slice": lambda x: torch.cat([x, x], 1)[1:, CAPACITY:],
    }[layout]
    call = call_of(device, cache="larger", cache_leftpad=[33, 0, 120], causal=True)
    for name in "k_cache", "v_cache":
        call[name] = relay(call[name].roll(int(layout == "a slice"), 0))
    with torch.inference_mode():
        check(call)


@pytest.mark.parametrize(("batch", "rows", "new"), [(0, 3, 3), (3, 0, 3), (3, 3, 0)])
def test_empty_inputs(device, batch, rows, new):
    call = call_of(device, causal=True)
    call |= {"q": call["q"][:batch, :rows], "cache_seqlens": call["cache_seqlens"][:batch]}
    call |= {name: call[name][:batch, :new] for name in "kv"}
    caches = expected_of(call)[1:3]
    out = flash_attn_with_kvcache(**call)
    assert out.shape == call["q"].shape and out.isfinite().all()
    assert_caches(call, *caches)


def test_every_option_of_the_scores():
    options = {"softcap": 3.0, "softmax_scale": 0.2, "window_size": (-1, 1), "pairs": 32}
    for slopes in [0.5, 0.2, 0.1, 0.0], torch.rand(3, 4):
        check(call_of("cpu", alibi_slopes=slopes, **options))


@pytest.mark.emulates(None)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(256, 120), (264, 0), (21, 9)])
def test_the_append_alone(device, size, pairs, interleaved):
    """With several blocks of heads, and several steps over the features."""
    shapes = {"size": size, "pairs": pairs, "heads": (18, 9), "rows": 2}
    call = call_of(device, cache="paged", causal=True, rotary_interleaved=interleaved, **shapes)
    q, k_cache, v_cache, _ = expected_of(call)
    found, lengths = append(params.Params(**call))
    assert_caches(call, k_cache, v_cache)
    torch.testing.assert_close(found, q)
    assert lengths.tolist() == [n + 3 for n in CACHED]


@pytest.mark.emulates(1)
@pytest.mark.parametrize(
    ("cache", "name", "value"),
    [
        *(("plain", "cache_seqlens", n) for n in (126, -1, 2**31 - 1)),
        ("paged", "cache_seqlens", 126),
        *(("paged", "block_table", n) for n in (30, -1)),
        ("indexed", "cache_batch_idx", 5),
    ],
)
def test_a_sequence_that_does_not_fit_writes_nothing_and_is_nan(device, cache, name, value):
    call = call_of(device, cache=cache, causal=True)
    before = {n: call[n].clone() for n in ("k_cache", "v_cache")}
    sound = call | {n: x.clone() for n, x in before.items()}
    expected = flash_attn_with_kvcache(**sound)
    for n, x in before.items():
        sound[n][places(call, 0, 70, 73)] = math.nan
        if name == "cache_seqlens":  # so that the NaN cannot come from what it does not hold
            sound[n].nan_to_num_(), call[n].copy_(x.nan_to_num())
    call[name][0] = value
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert_caches(call, sound["k_cache"], sound["v_cache"])
    assert out[0].isnan().all() and lse[0].isnan().all()
    torch.testing.assert_close(out[1:], expected[1:], atol=0.02, rtol=0.02)


def test_the_reference_writes_nothing_when_no_sequence_fits():
    call = call_of("cpu") | {"cache_seqlens": integers([126] * 3, "cpu")}
    before = call["k_cache"].clone(), call["v_cache"].clone()
    assert reference.append(params.Params(**call))[0].isnan().all()
    assert_caches(call, *before)


def test_cache_seqlens_may_be_an_int_or_absent(device):
    call = call_of(device, causal=True) | {"cache_seqlens": integers([60] * 3, device)}
    call["k_cache"].normal_(), call["v_cache"].normal_()
    run = functools.partial(flash_attn_with_kvcache, return_softmax_lse=True)
    check(call, lambda: run(**call | {"cache_seqlens": 60}))
    whole = {name: call[name] for name in ("q", "k_cache", "v_cache")}
    check(whole | {"cache_seqlens": integers([CAPACITY] * 3, device)}, lambda: run(**whole))


@pytest.mark.kernels
@pytest.mark.emulates(1)
@pytest.mark.parametrize("case", ["rotary", "paged", "indexed"])
def test_a_step_is_two_launches_and_no_planning(device, case):
    flash_attn_with_kvcache(**call_of(device, **CASES[case]))
    call = call_of(device, **CASES[case])
    versions = call["k_cache"]._version, call["v_cache"]._version
    with mock.patch.object(params, "_check_sequences", side_effect=AssertionError):
        check(call)
    assert call["k_cache"]._version > versions[0] and call["v_cache"]._version > versions[1]
    first, second = kernels_launched(lambda: flash_attn_with_kvcache(**call))
    assert "attention_kvcache" in first and "attention_decode" in second


@pytest.mark.kernels
def test_one_split_runs_the_kernel_that_never_splits(device):
    call = call_of(device, num_splits=1, new=0, causal=True)
    (name,) = kernels_launched(lambda: flash_attn_with_kvcache(**call))
    assert "vidrial_attention" in name and "decode" not in name


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["rotary", "paged", "left padding"])
def test_one_graph_serves_every_step(case):
    call = call_of("cuda", **CASES[case] | {"rows": 1, "new": 1})
    run = functools.partial(flash_attn_with_kvcache, **call, return_softmax_lse=True)
    with never_synchronising():
        run()
    replay = captured(run)
    for _ in range(3):
        for name in "qkv":
            call[name].normal_()
        check(call, replay)
        call["cache_seqlens"] += 1


@pytest.mark.parametrize("case", ["paged", "no append", "left padding"])
def test_it_compiles_whole(device, case):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend=backend)
    call = call_of(device, **CASES[case])
    call |= {name: call[name].clone() for name in ("k_cache", "v_cache")}
    check(call, lambda: compiled(**call, return_softmax_lse=True))


@pytest.mark.parametrize("as_one", [False, True])
def test_inductor_updates_the_cache_where_it_lies(as_one):
    call = call_of("cpu")
    caches = [call.pop(name).clone() for name in ("k_cache", "v_cache")]
    caches = torch.stack(caches) if as_one else caches

    @torch.compile(fullgraph=True)
    def step(caches):
        return flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **call)

    with mock.patch.object(reference, "append", side_effect=reference.append) as spy:
        step(caches)
    ((p,),) = (each.args for each in spy.call_args_list)
    assert [x.data_ptr() for x in (p.k_cache, p.v_cache)] == [x.data_ptr() for x in caches]


def test_an_int_cache_seqlens_does_not_recompile_for_each_value():
    torch.compiler.reset()
    graphs, call = [], call_of("cpu")

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend=backend)
    for cached in range(5, 10):
        compiled(**call | {"cache_seqlens": cached})
    assert len(graphs) == 2


def test_opcheck():
    p = params.Params(**call_of("cpu", pairs=8))
    p = p._replace(k_cache=p.k_cache.nan_to_num(), v_cache=p.v_cache.nan_to_num())
    torch.library.opcheck(op.op.op, tuple(p), test_utils=("test_schema", "test_faketensor"))


def test_it_runs_with_gradients_enabled_and_its_backward_raises(device):
    call = call_of(device)
    expected = expected_of(call)[1:3]
    out = flash_attn_with_kvcache(**call | {"k": call["k"].clone().requires_grad_()})
    assert_caches(call, *expected)
    assert not call["k_cache"].requires_grad
    with pytest.raises(NotImplementedError, match="forward only"):
        out.mul_(2).sum().backward()


@pytest.mark.kernels
@pytest.mark.emulates(1)
def test_float64_falls_back(device, request):
    call = call_of(device, pairs=16)
    call = {name: x.double() if x.is_floating_point() else x for name, x in call.items()}
    before = call["k_cache"].clone(), call["v_cache"].clone()
    with pytest.raises(tv.FallbackError):
        flash_attn_with_kvcache(**call)
    assert_caches(call, *before)
    request.getfixturevalue("lenient")
    with pytest.warns(tv.FallbackWarning):
        check(call)


@pytest.mark.emulates(0)
def test_float32(device):
    call = call_of(device, pairs=16)
    check({name: x.float() / 3 if x.is_floating_point() else x for name, x in call.items()})


FAULTS = {
    "all of k, v and cache_seqlens": lambda c: {"cache_seqlens": None},
    "all of k, v": lambda c: {"v": None},
    "all of rotary_cos": lambda c: {"rotary_sin": None},
    "rotary embedding needs": lambda c: {"k": None, "v": None},
    "a row for each": lambda c: {n: c[n][:-1] for n in ("rotary_cos", "rotary_sin")},
    "at most 32 columns": lambda c: {n: c[n].repeat(1, 5) for n in ("rotary_cos", "rotary_sin")},
    "rotary_cos must have q's dtype": lambda c: {"rotary_cos": c["rotary_cos"].float()},
    "v must be .batch, new": lambda c: {"v": c["v"][:, :2]},
    "new tokens overflow": lambda c: {n: c[n].repeat(1, 43, 1, 1) for n in "kv"},
    "less the 3 new tokens": lambda c: {"cache_seqlens": 126},
    "an int or a tensor": lambda c: {"cache_seqlens": CACHED},
    "cache_seqlens must be 1-D": lambda c: {"cache_seqlens": c["cache_seqlens"][:2]},
    "cannot be combined": lambda c: {
        "block_table": c["cache_seqlens"][:, None],
        "cache_leftpad": c["cache_seqlens"],
    },
    "the same layout": lambda c: {
        "v_cache": c["v_cache"].contiguous(),
        "cache_leftpad": c["cache_seqlens"],
    },
    "is expanded": lambda c: {"v_cache": c["v_cache"][:1].expand(3, -1, -1, -1)},
    "does not match": lambda c: {"v_cache": c["v_cache"][:, :-1]},
    "num_splits": lambda c: {"num_splits": 4},
    "alibi_slopes": lambda c: {"alibi_slopes": c["q"].new_ones(3, dtype=torch.float32)},
    "scale must be finite": lambda c: {"softmax_scale": math.inf},
    "not a multiple": lambda c: {"q": c["q"][:, :, :3]},
}


@pytest.mark.emulates(1)
def test_a_call_that_raises_leaves_the_cache_alone(device):
    call = call_of(device, pairs=8)
    if on_kernels(device):  # a replay must not let them through
        flash_attn_with_kvcache(**call_of(device, pairs=8))
    before = call["k_cache"].clone(), call["v_cache"].clone()
    for words, fault in FAULTS.items():
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=words):
            flash_attn_with_kvcache(**call | fault(call))
        assert_caches(call, *before)
