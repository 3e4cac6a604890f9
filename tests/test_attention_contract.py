"""What the two attention functions accept, refuse, and hand to PyTorch."""

import math
import warnings

import pytest
import torch
from support import assert_attention, bottom_right, check_sdpa, math_sdpa, qkv
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_vidrial as tv

gpu = pytest.mark.gpu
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
def test_ranks_and_broadcasting(device, q_leading, k_leading, v_leading):
    shapes = (*q_leading, 30, 64), (*k_leading, 50, 64), (*v_leading, 50, 64)
    check_sdpa(*(torch.randn(shape, device=device).bfloat16() for shape in shapes))


def test_the_output_is_laid_out_like_the_query(device):
    q, k, v = qkv(device)
    assert check_sdpa(q, k, v).is_contiguous()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert check_sdpa(q, k, v).stride() == q.stride()


def test_key_and_value_grouped_differently(device):
    q, k, v = qkv(device, heads=8)
    check_sdpa(q, k[:, :2], v[:, :4], enable_gqa=True)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("rows", "keys"), [(20, 90), (90, 20)])
def test_causal_bias_objects(device, rows, keys):
    q, k, v = qkv(device, rows=rows, keys=keys)
    out = tv.scaled_dot_product_attention(q, k, v, causal_lower_right(rows, keys))
    assert_attention(out, q, k, v, bottom_right(q, k))
    out = tv.scaled_dot_product_attention(q, k, v, causal_upper_left(rows, keys))
    assert_attention(out, q, k, v, is_causal=True)


def test_autocast(device):
    q, k, v = qkv(device)
    with torch.autocast(device, torch.bfloat16):
        out = tv.scaled_dot_product_attention(q.float(), k.float(), v)
    assert_attention(out, q, k, v)


@quiet
@pytest.mark.parametrize("kind", ["bool", "same dtype", "float32", "one row", "per head"])
def test_masks(device, lenient, kind):
    q, k, v = qkv(device, rows=40, keys=56)
    bias = torch.randn(2, 1, 40, 56, device=device)
    masks = {
        "bool": bias > -1,
        "same dtype": bias.to(q.dtype),
        "float32": bias,
        "one row": bias[0, 0, 0] > -1,
        "per head": torch.randn(4, 40, 56, device=device) > -1,
    }
    check_sdpa(q, k, v, masks[kind])


@quiet
def test_a_mask_in_five_dimensions(device, lenient):
    q, k, v = (x.unflatten(0, (2, 3)) for x in qkv(device, batch=6, rows=40))
    check_sdpa(q, k, v, torch.randn(3, 1, 40, 40, device=device) > -1)


@quiet
def test_a_mask_with_is_causal_applies_both(device, lenient):
    q, k, v = qkv(device, rows=40)
    mask = (torch.randn(40, 40, device=device) > 0).fill_diagonal_(True)
    out = tv.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
    assert_attention(out, q, k, v, mask.tril())


@quiet
@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.bfloat16).min])
def test_a_row_that_a_mask_hides(device, lenient, hidden):
    q, k, v = qkv(device, rows=64)
    mask = torch.ones(64, 64, device=device, dtype=torch.bool if hidden is False else q.dtype)
    mask[5] = hidden
    check_sdpa(q, k, v, mask)


@quiet
def test_dropout(device, lenient):
    q = torch.zeros(1, 8, 64, 64, device=device, dtype=torch.bfloat16)
    v = torch.eye(64, device=device, dtype=q.dtype).repeat(1, 8, 1, 1)
    weights = tv.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    assert weights.unique().tolist() == [0, 2 / 64]
    assert (weights == 0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert not tv.scaled_dot_product_attention(q, q, v, dropout_p=1).any()


@quiet
@pytest.mark.parametrize(("rows", "keys"), [(64, 64), (24, 64), (64, 24)])
@pytest.mark.parametrize("with_lse", [False, True])
def test_gradients(device, lenient, rows, keys, with_lse):
    inputs = qkv(device, rows=rows, keys=keys, key_heads=2)
    keep, seeing = bottom_right(*inputs[:2]), slice(max(rows - keys, 0), None)

    def ours(q, k, v):
        if not with_lse:
            return tv.attention(q, k, v, causal=True).sum()
        out, lse = tv.attention(q, k, v, causal=True, return_lse=True)
        return out.sum() + lse[..., seeing].sum()

    def formula(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = (q @ k.mT / 8).where(keep, -math.inf)[:, :, seeing]
        return (scores.softmax(-1) @ v).sum() + with_lse * scores.logsumexp(-1).sum()

    def gradients(loss, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        return torch.autograd.grad(loss(*leaves), leaves)

    runs = (ours, torch.bfloat16), (formula, torch.float64), (formula, torch.bfloat16)
    for actual, exact, plain in zip(*(gradients(*run) for run in runs), strict=True):
        tv.testing.assert_accurate(actual, exact=exact, plain=plain, inputs=inputs)


@quiet
def test_forward_mode_is_not_silently_zero(device, lenient):
    primals, tangents = (tuple(qkv(device, rows=9, dtype=torch.float64)) for _ in range(2))
    ours = torch.func.jvp(tv.scaled_dot_product_attention, primals, tangents)
    torch.testing.assert_close(ours, torch.func.jvp(math_sdpa, primals, tangents))


@quiet
def test_window_softcap_and_sinks(device, lenient):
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
    "float32": lambda q, k, v: (q.float(), k.float(), v.float()),
    "head sizes": lambda q, k, v: (q.repeat(1, 1, 1, 5), k.repeat(1, 1, 1, 5), v),
    "gradients": lambda q, k, v: (q.requires_grad_(), k, v),
    "attn_mask": lambda q, k, v: (q, k, v, bottom_right(q, k)),
}


@gpu
@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_warns_once_or_raises(lenient, monkeypatch, reason):
    inputs = FALLBACKS[reason](*qkv("cuda"))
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
        {"sinks": torch.zeros(3)},
        {"mask": torch.zeros(7, dtype=torch.bool)},
        {"kv_lengths": torch.zeros(2)},
        {"q_lengths": torch.zeros(3, dtype=torch.int32)},
        {"page_table": torch.zeros(2, dtype=torch.int32)},
    ],
)
def test_wrong_attention_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tv.attention(*qkv("cpu"), **options)
