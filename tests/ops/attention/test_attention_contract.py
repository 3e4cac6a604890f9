"""What the two attention functions accept, refuse, and hand to PyTorch."""

import math
import warnings

import pytest
import torch
from support import assert_attention, bottom_right, check_sdpa, check_sdpa_training, qkv
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_vidrial as tv

quiet = pytest.mark.filterwarnings("ignore::torch_vidrial.FallbackWarning")


@pytest.mark.parametrize(
    ("q_leading", "k_leading", "v_leading"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2)),
        ((2, 4), (1, 4), (1, 4)),
        ((1, 4), (2, 4), (2, 4)),
        ((2, 4), (2, 1), (2, 1)),
        ((2, 1), (2, 4), (2, 4)),
        ((2, 4), (2, 1), (2, 4)),
        ((2, 4), (4,), ()),
        ((2, 1, 4), (1, 3, 4), (4,)),
    ],
)
@pytest.mark.emulates(0)
def test_ranks_and_broadcasting(device, q_leading, k_leading, v_leading):
    shapes = (*q_leading, 30, 64), (*k_leading, 50, 64), (*v_leading, 50, 64)
    check_sdpa_training(*(torch.randn(shape, device=device).bfloat16() for shape in shapes))


def test_the_output_is_laid_out_like_the_query(device):
    q, k, v = qkv(device)
    assert check_sdpa(q, k, v).is_contiguous()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert check_sdpa(q, k, v).stride() == q.stride()


@pytest.mark.emulates(0)
def test_key_and_value_grouped_differently(device):
    q, k, v = qkv(device, heads=8)
    check_sdpa_training(q, k[:, :2], v[:, :4], enable_gqa=True)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("rows", "keys"), [(20, 90), (90, 20)])
@pytest.mark.emulates(0)
def test_causal_bias_objects(device, rows, keys):
    q, k, v = qkv(device, rows=rows, keys=keys)
    out = tv.scaled_dot_product_attention(q, k, v, causal_lower_right(rows, keys))
    assert_attention(out, q, k, v, bottom_right(q, k))
    out = tv.scaled_dot_product_attention(q, k, v, causal_upper_left(rows, keys))
    assert_attention(out, q, k, v, is_causal=True)


def test_autocast(device):
    q, k, v = qkv(device)
    leaves = [x.requires_grad_() for x in (q.float(), k.float(), v.clone())]
    with torch.autocast(device, torch.bfloat16):
        out = tv.scaled_dot_product_attention(*leaves)
        gradients = torch.autograd.grad(out, leaves, out)
    assert_attention(out.detach(), q, k, v)
    assert [x.dtype for x in gradients] == [torch.float32, torch.float32, torch.bfloat16]
    inputs = [x.requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(tv.scaled_dot_product_attention(*inputs), inputs, out)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0, check_dtype=False)


@quiet
@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.bfloat16).min])
def test_the_fallback_on_a_row_that_a_mask_hides(device, lenient, hidden):
    mask = torch.ones(
        64, 64, device=device, dtype=torch.bool if hidden is False else torch.bfloat16
    )
    mask[5] = hidden
    check_sdpa(*qkv(device, rows=64, size=584), mask)


@quiet
def test_window_softcap_and_sinks_in_float64(device, lenient):
    q, k, v = qkv(device, rows=12, keys=20, dtype=torch.float64)
    sinks = torch.randn(4, device=device, dtype=q.dtype)
    out, lse = tv.attention(q, k, v, window=(3, 1), softcap=2.0, sinks=sinks, return_lse=True)
    keep = torch.ones(12, 20, dtype=torch.bool, device=device).tril(8 + 1).triu(8 - 3)
    scores = (2 * torch.tanh(q @ k.mT / 8 / 2)).where(keep, -math.inf)
    scores = torch.cat([scores, sinks.view(4, 1, 1).expand(2, 4, 12, 1)], -1)
    torch.testing.assert_close(out, scores.softmax(-1)[..., :-1] @ v)
    torch.testing.assert_close(lse, scores.logsumexp(-1).float())


@quiet
def test_device_lengths_and_pages(device, lenient):
    q, k, v = qkv(device, rows=6, keys=32, dtype=torch.float64)
    expected = torch.zeros_like(q)
    expected[0, :, :4] = tv.attention(q[:1, :, :4], k[:1, :, :19], v[:1, :, :19], causal=True)
    expected[1] = tv.attention(q[1:], k[1:], v[1:], causal=True)
    q[0, :, 4:] = k[0, :, 19:] = v[0, :, 19:] = math.nan
    rows, keys = torch.tensor([[4, 99], [19, 32]], device=device)
    sizes = {"causal": True, "q_lengths": rows, "kv_lengths": keys}
    torch.testing.assert_close(tv.attention(q, k, v, **sizes), expected)

    k, v = (x.unflatten(2, (2, 16)).transpose(1, 2).flatten(0, 1).flip(0) for x in (k, v))
    table = torch.tensor([[3, 2], [1, 0]], device=device)
    torch.testing.assert_close(tv.attention(q, k, v, page_table=table, **sizes), expected)


FALLBACKS = {
    "float32": lambda q, k, v: (q.float(), k.float(), v.repeat(1, 1, 1, 5).float()),
    "head sizes": lambda q, k, v: (q.repeat(1, 1, 1, 10), k.repeat(1, 1, 1, 10), v),
    "not torch.float64": lambda q, k, v: (
        q.double().requires_grad_(),
        k.double(),
        v.double(),
        bottom_right(q, k),
    ),
}


@pytest.mark.kernels
@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_warns_once_or_raises(device, lenient, monkeypatch, reason):
    inputs = FALLBACKS[reason](*qkv(device))
    with pytest.warns(tv.FallbackWarning, match=reason):
        check_sdpa(*inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tv.FallbackWarning)
        check_sdpa(*inputs)
    monkeypatch.setenv("TORCH_VIDRIAL_STRICT", "1")
    with pytest.raises(tv.FallbackError, match=reason):
        check_sdpa(*inputs)


WRONG_SDPA = {
    "key has length 150, but value has length 149": lambda q, k, v: ((q, k, v[:, :, 1:]), {}),
    "query has head size 64, but key has 32": lambda q, k, v: ((q, k[..., :32], v), {}),
    "one floating-point dtype": lambda q, k, v: ((q, k.half(), v), {}),
    "one device": lambda q, k, v: ((q, k.to("meta"), v), {}),
    "enable_gqa=True": lambda q, k, v: ((q, k[:, :2], v[:, :2]), {}),
    "not a multiple of key's 3": lambda q, k, v: ((q, k[:, :3], v[:, :3]), {"enable_gqa": True}),
    "two dimensions": lambda q, k, v: ((q[0, 0, 0], k, v), {}),
    "attn_mask must be bool or floating": lambda q, k, v: ((q, k, v, bottom_right(q, k).int()), {}),
    "attn_mask of shape": lambda q, k, v: ((q, k, v, bottom_right(q, k)[1:]), {}),
    "attn_mask is causal for 3": lambda q, k, v: ((q, k, v, causal_lower_right(3, 5)), {}),
    "dropout_p must": lambda q, k, v: ((q, k, v), {"dropout_p": 1.5}),
    "scale must": lambda q, k, v: ((q, k, v), {"scale": math.nan}),
}


@pytest.mark.parametrize("message", WRONG_SDPA)
def test_wrong_sdpa_arguments_are_named(device, message):
    arguments, options = WRONG_SDPA[message](*qkv(device))
    with pytest.raises((TypeError, ValueError), match=message):
        tv.scaled_dot_product_attention(*arguments, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (-1, 0)},
        {"window": 3},
        {"softcap": 0},
        {"softcap": math.inf},
        {"dropout_p": -0.1},
        {"sinks": torch.zeros(3)},
        {"mask": torch.zeros(1, 1, 1, 1, 1)},
        {"mask": torch.zeros(7, dtype=torch.bool)},
        {"kv_lengths": torch.zeros(2)},
        {"q_lengths": torch.zeros(3, dtype=torch.int32)},
        {"page_table": torch.zeros(2, dtype=torch.int32)},
    ],
)
def test_wrong_attention_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tv.attention(*qkv("cpu"), **options)
