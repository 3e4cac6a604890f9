"""Decode with heads of over 256 columns, and with values that are the keys' first columns."""

import itertools
import math
import runpy
from unittest import mock

import pytest
import torch
from config_checks import planned
from devices import by_device
from mods import formula
from ragged import assert_right, check_inference, filled_past, integers, paged
from support import ROOT, captured, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import decode as decoding
from torch_vidrial.ops.attention.kernels.decode import decode
from torch_vidrial.ops.attention.kernels.decode_configs import Tuning
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.runtime import replay
from torch_vidrial.tuning import records, space
from torch_vidrial.tuning.trial import Trial

pytestmark = pytest.mark.kernels
KEYS = [500, 0, 1, 65]


def latent_call(device, heads=16, rows=1, size=576, rank=512, **shape):
    q, cache, _ = qkv(device, len(KEYS), heads, rows, size, keys=max(KEYS), key_heads=1, **shape)
    return (q, cache, cache[..., :rank]), integers(KEYS, device)


def plans_of(run):
    """Whether each call that is planned in Python reads its values from the keys."""
    with mock.patch.object(decoding, "decode", wraps=decode, definition=decode.definition) as spy:
        run()
    return [call.args[1] for call in spy.call_args_list]


@pytest.mark.parametrize(
    ("heads", "rows"), [(24, 3), (16, 1), (16, 4), (128, 1), (128, 3), (128, 4)]
)
@pytest.mark.emulates(2)
def test_any_heads_and_tokens(device, heads, rows):
    (q, cache, _), lengths = latent_call(device, heads, rows)
    cache = filled_past(cache, lengths, math.nan)
    check_inference(q, cache, cache[..., :512], causal=True, kv_lengths=lengths)


@pytest.mark.parametrize("page_size", [64, 16, 1])
@pytest.mark.emulates(0)
def test_pages(device, page_size):
    (q, cache, values), lengths = latent_call(device, 40, 2)
    pool, _, table = paged(cache, values, page_size)
    options = {"causal": True, "kv_lengths": lengths}
    found = tv.attention(q, pool, pool[..., :512], page_table=table, return_lse=True, **options)
    assert_right(found, q, cache, values, **options)

    table[0, 3] = len(pool)
    out = tv.attention(q, pool, pool[..., :512], page_table=table, **options)
    assert out[0].isnan().all() and out[1:].equal(found[0][1:])


@pytest.mark.parametrize(("size", "rank"), [(288, 256), (330, 330)])
@pytest.mark.emulates(0)
def test_other_latent_sizes(device, size, rank):
    inputs, lengths = latent_call(device, 20, 2, size, rank, dtype=torch.float16)
    check_inference(*inputs, kv_lengths=lengths)


@pytest.mark.parametrize(("size", "value_size"), [(512, 512), (576, 64), (40, 300)])
def test_values_of_their_own(device, size, value_size):
    inputs = qkv(device, len(KEYS), 8, 3, size, keys=max(KEYS), key_heads=2, value_size=value_size)
    check_inference(*inputs, causal=True, kv_lengths=integers(KEYS, device))


@pytest.mark.emulates(0)
def test_every_feature_together(device):
    inputs, lengths = latent_call(device, 24, 4)
    check_inference(
        *inputs, window=(300, 1), softcap=4.0, sinks=torch.randn(24, device=device),
        mask=torch.rand(len(KEYS), 1, 4, max(KEYS), device=device) < 0.7,
        alibi_slopes=torch.rand(24, device=device) / 50, kv_lengths=lengths,
        q_lengths=integers([3, 4, 0, 1], device),
    )  # fmt: skip


@pytest.mark.emulates(0)
def test_traced_functions_on_tiles_smaller_than_a_block_of_the_mask(device):
    inputs = qkv(device, 2, 4, 3, 512, keys=500, key_heads=2)

    def score_mod(score, b, h, q, kv):
        return score + (kv % 7) / 4

    def mask_mod(b, h, q, kv):
        return (kv < 40) | (kv > 300 + 50 * h - q)

    tv.testing.assert_accurate(
        tv.flex_attention(*inputs, score_mod, mask_mod=mask_mod, enable_gqa=True),
        exact=formula(*(x.double() for x in inputs), score_mod, mask_mod),
        plain=formula(*inputs, score_mod, mask_mod),
        inputs=inputs[2:],
    )


def test_a_rising_maximum_rescales_both_halves(device):
    (q, cache, _), lengths = latent_call(device)
    cache = (
        cache.sign() * torch.linspace(1, 4, max(KEYS), device=device).round()[:, None].bfloat16()
    )
    check_inference(q.sign(), cache, cache[..., :512], scale=0.5, kv_lengths=lengths)


def test_one_graph_serves_every_length(device):
    inputs, lengths = latent_call(device, by_device(device, 128, 16))
    again = captured(lambda: tv.attention(*inputs, kv_lengths=lengths, return_lse=True))
    for length in (500, 0, 64, 129):
        lengths.copy_(integers([length, length // 3, 1, length // 2], device))
        assert_right(again(), *inputs, kv_lengths=lengths)


def test_a_replay_is_kept_to_values_that_are_in_the_keys(device):
    q, cache, other = qkv(device, 2, 4, 1, 256, keys=100, key_heads=1)
    q, keys = q[..., :128], cache[..., :128]
    replay.forget_all()
    views = [
        (cache[..., :128], [True]),
        (other[..., :128], [False]),  # the same layout
        (cache[..., 128:], []),
        (cache.view(2, 1, 200, 128)[:, :, :100], [False]),  # the same address
        (cache[..., :128], []),
    ]
    for values, plans in views:
        assert plans_of(lambda values=values: check_inference(q, keys, values)) == plans


def test_the_view_survives_torch_compile(device):
    (q, cache, _), lengths = latent_call(device)

    @torch.compile(fullgraph=True, backend=by_device(device, "inductor", "aot_eager"))
    def step(q, cache):
        return tv.attention(q, cache, cache[..., :512], kv_lengths=lengths)

    replay.forget_all()
    found = []
    assert plans_of(lambda: found.append(step(q, cache))) == [True]
    assert_right(found, q, cache, cache[..., :512], kv_lengths=lengths)


def test_the_tuners_copies_keep_the_latent_spec(device):
    inputs, _ = latent_call(device)
    assert Trial(decode.definition, (Params(*inputs), True)).call.spec.latent


@pytest.mark.gpu
@pytest.mark.usefixtures("no_records")
def test_tuning_records_the_latent_spec(monkeypatch):
    monkeypatch.setattr(space, "every_tuning", lambda kind: [])  # so only the default is compiled
    inputs, lengths = latent_call("cuda")
    with tv.autotune(progress=False):
        check_inference(*inputs, kv_lengths=lengths)
    assert [record.spec["latent"] for record in records.stored()] == [True]
    replay.forget_all()


@pytest.mark.emulates(0)
def test_configs_that_no_call_gets_by_default(device):
    inputs, lengths = latent_call(device, 40, 2, 320, 300)
    p, tunings = Params(*inputs, kv_lengths=lengths), [Tuning(32, 2, False), Tuning(16, 3, True)]
    assert tv.testing.check_configs(decode, p, True, tunings=tunings) == 2


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "sm_86"])
def test_which_sizes_have_a_config(arch):
    gpu, sizes = jit.target_named(arch), (1, 200, 257, 400, 512)
    for size, value_size, latent in itertools.product((*sizes, 576), sizes, (False, True)):
        if value_size <= size or not latent:
            case = {"head_size": size, "value_size": value_size, "latent": latent}
            too_large = (
                gpu.shared_bytes < 100 << 10 and size == 576 and value_size > 128 and not latent
            )
            assert (
                decode.definition.has_config(planned(decode.definition, **case).spec, gpu)
                != too_large
            ), case


def test_a_call_with_no_config_is_left_to_the_forward():
    with tv.emulate("sm_86"):
        inputs = qkv("cpu", 1, 4, 1, 576, keys=20, key_heads=1, value_size=512)
        assert decoding.if_preferred(Params(*inputs)) is None


@pytest.mark.emulates(0)
def test_the_example_agrees_with_the_plain_form(device, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples/latent_attention.py"))
    layer = example["LatentAttention"](128, 16, 64).to(device, torch.bfloat16)
    example["decode"](layer, [130, 0, 62], steps=3)  # which asserts it at each step
    assert "lengths [133, 3, 65]" in capsys.readouterr().out
