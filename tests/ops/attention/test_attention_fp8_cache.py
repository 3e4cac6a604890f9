"""Keys and values in e4m3, judged against the dequantised cache."""

import itertools
import math

import pytest
import torch
from config_checks import planned
from ragged import assert_right, filled_past, integers, paged
from support import HOPPER, captured, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.cli.naming import BUILT_IN
from torch_vidrial.tuning import selection

E4M3 = torch.float8_e4m3fn
KEYS = [700, 0, 1, 129]
# With two heads a key head: warps that widen for themselves, decode on widened tiles, and prefill.
in_each_kernel = pytest.mark.parametrize("rows", [2, 12, 90])


class Cache:
    """Its scales are powers of two, so that the queries' dtype holds the real values exactly."""

    def __init__(self, device, rows, size=128, **shape):
        self.q, k, v = qkv(device, len(KEYS), 4, rows, size, keys=max(KEYS), key_heads=2, **shape)
        self.lengths = integers(KEYS, device)
        self.k, self.v = (filled_past(x * 32, self.lengths, math.nan).to(E4M3) for x in (k, v))
        self.k_scale = torch.tensor([2.0**-5, -(2.0**-4)], device=device)
        self.v_scale = torch.tensor(2.0**-7, device=device)

    def attend(self, page_size=None, **options):
        k, v = self.k, self.v
        if page_size:
            k, v, options["page_table"] = paged(k.float(), v.float(), page_size)
            k, v = k.to(E4M3), v.to(E4M3)
        options |= {"k_scale": self.k_scale, "v_scale": self.v_scale, "kv_lengths": self.lengths}
        return lambda: tv.attention(self.q, k, v, causal=True, return_lse=True, **options)

    def judge(self, found, **options):
        k, v = self.k.float() * self.k_scale[:, None, None], self.v.float() * self.v_scale
        inputs = self.q, k.to(self.q.dtype), v.to(self.q.dtype)
        assert_right(found, *inputs, causal=True, kv_lengths=self.lengths, **options)


@in_each_kernel
@pytest.mark.emulates(2)
def test_pages_with_scales_and_lengths_that_change_under_replay(device, rows):
    cache = Cache(device, rows)
    attend = cache.attend(page_size=16)  # which keeps the pages alive
    replay = captured(attend)
    cache.judge(replay())
    cache.lengths -= 63
    cache.k_scale /= 2
    cache.v_scale *= 4
    cache.judge(replay())


@pytest.mark.parametrize("rows", [2, 90])
@pytest.mark.emulates(0)
def test_a_dense_cache_with_every_variant(device, rows):
    cache = Cache(device, rows, 80, dtype=torch.float16)
    options = {"softcap": 5.0, "window": (300, None), "sinks": torch.randn(4, device=device)}
    options["alibi_slopes"] = torch.rand(4, device=device) / 50
    options["mask"] = torch.rand(len(KEYS), 1, 1, max(KEYS), device=device) < 0.8
    cache.judge(cache.attend(**options)(), **options)


@pytest.mark.parametrize(
    ("rows", "size", "page_size"),
    [(2, 256, None), (90, 256, 1), (2, 64, 1), (90, 576, 64), (1, 576, 64)],
)
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(3)
def test_other_head_and_page_sizes(device, rows, size, page_size):
    cache = Cache(device, rows, size, value_size=min(size, 512))
    cache.judge(cache.attend(page_size)())


@pytest.mark.emulates(0)
def test_a_latent_cache(device):
    cache = Cache(device, 2, 576)
    cache.v = cache.k[..., :512]
    cache.judge(cache.attend()())


@pytest.mark.parametrize("rows", [2])
def test_queries_beyond_float16_and_a_nan_in_the_cache(device, rows):
    cache = Cache(device, rows)
    cache.q *= 2.0**40
    cache.k_scale *= 2.0**-40
    cache.judge(cache.attend(page_size=16)())
    cache.k.view(torch.uint8)[0, 0, 5, 7], cache.v.view(torch.uint8)[3, 1, 9, 2] = 0x7F, 0xFF
    out = cache.attend(page_size=16)()[0]
    assert out[0, :2].isnan().all() and out[3, 2:, :, 2].isnan().all()
    assert not out[0, 2:].isnan().any()


def test_autocast_and_compile_leave_the_cache_as_it_is():
    cache = Cache("cpu", 2)
    right = cache.attend()()[0]
    cache.q = cache.q.float()
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(cache.attend(), backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled()[0], right)


def test_a_backward_is_refused():
    cache = Cache("cpu", 2)
    cache.q.requires_grad_()
    with pytest.raises(NotImplementedError, match="FP8 cache is forward only"):
        cache.attend()()[0].sum().backward()


ONE = torch.tensor(1.0)
MISTAKES = {
    "key is torch.float8_e4m3fn, and so needs k_scale": lambda k: {"k_scale": None},
    "value is torch.float8_e4m3fn, and so needs v_scale": lambda k: {"v_scale": None},
    "k_scale must be a tensor, not float": lambda k: {"k_scale": 1.0},
    "v_scale must be float32, not torch.bfloat16": lambda k: {"v_scale": ONE.bfloat16()},
    r"k_scale must .* 2 key heads, but has shape \(4,\)": lambda k: {"k_scale": torch.ones(4)},
    r"v_scale must .* but has shape \(2, 1\)": lambda k: {"v_scale": torch.ones(2, 1)},
    "k_scale is on meta": lambda k: {"k_scale": ONE.to("meta")},
    "k_scale is for a key of torch.float8": lambda k: {"k": k.bfloat16(), "v": k.bfloat16()},
    "key and value both be torch.float8_e4m3fn": lambda k: {"v": k.bfloat16()},
    "dtype of 16 bits or more": lambda k: {"q": k},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    cache = Cache("cpu", 2)
    given = {"q": cache.q, "k": cache.k, "v": cache.v, "k_scale": ONE, "v_scale": ONE}
    with pytest.raises((TypeError, ValueError), match=message):
        tv.attention(**given | MISTAKES[message](cache.k))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("attention_decode", {"head_size": size}) for size in (64, 128)),
        ("attention_decode", {"length": 8, "page_size": 16}),
        *(("attention", {"head_size": size, "causal": True}) for size in (64, 128, 256)),
        ("attention", {"page_size": 16, "causal": True}),
    ],
    ids=str,
)
@pytest.mark.sampled(0)
def test_default_configs_compile_cleanly(name, case):
    kernel = BUILT_IN[name].definition
    call = planned(kernel, fp8_cache=True, **case)
    tuning = selection.choose(kernel, call, HOPPER).tuning
    assert jit.build(kernel.template.program(HOPPER, call.spec, tuning)).slowdowns == []


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_every_size_has_a_config(arch):
    kernel, gpu = BUILT_IN["attention"].definition, jit.target_named(arch)
    for size, page_size, mask in itertools.product((8, 192, 256, 576), (None, 1), (None, "bias")):
        shape = {"head_size": size, "value_size": min(size, 512), "length": 64}
        call = planned(kernel, fp8_cache=True, page_size=page_size, mask=mask, **shape)
        assert kernel.has_config(call.spec, gpu), call.spec
    decode = BUILT_IN["attention_decode"].definition
    for size, length in itertools.product((8, 192, 256), (1, 16)):
        call = planned(decode, fp8_cache=True, head_size=size, length=length)
        assert decode.has_config(call.spec, gpu), call.spec
