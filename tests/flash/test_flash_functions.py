"""The dense and the varlen functions of torch_vidrial.flash_attn."""

import functools
import inspect
import math
import re

import flash_formula as formula
import pytest
import torch
from flash_formula import assert_follows, random
from ragged import integers, offsets_of
from support import ROOT, assert_trains_alike, captured

import torch_vidrial as tv
from torch_vidrial import flash_attn as fa

pytestmark = pytest.mark.emulates(0)
OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
}
# These only pass on to the op, so the reference is enough.
VARIANTS = [
    {"window_size": (5, -1)},
    {"window_size": (-1, 3), "softmax_scale": 0.3},
    {"window_size": (0, 0)},
    {"window_size": (7, 4), "causal": True, "softcap": 2},
    {"alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.0])},
    {"alibi_slopes": torch.linspace(0, 1, 12).view(3, 4), "causal": True},
]


def test_the_signatures_are_flash_attn_s():
    assert sorted(SIGNATURES) == sorted(fa.__all__)
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(fa, name)).parameters.values()
        plain = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
        assert str(plain) == f"({expected})"


def dense_inputs(device, rows, keys):
    return {
        "q": random(device, 3, rows, 4, 64),
        **{name: random(device, 3, keys, 2, 64) for name in "kv"},
    }


@pytest.mark.parametrize(("rows", "keys"), [(70, 150), (150, 70)])
def test_dense(device, rows, keys):
    tensors, plain = dense_inputs(device, rows, keys), functools.partial(formula.dense, causal=True)
    ours = functools.partial(fa.flash_attn_func, causal=True)
    out = assert_trains_alike(ours, lambda **x: plain(**x)[0], **tensors)["out"]
    found = ours(**tensors, return_attn_probs=True, deterministic=True)
    assert_follows(found, plain, *tensors.values())
    assert out.is_contiguous() and found[2].shape == (0,)


def varlen_inputs(device):
    tensors = {"q": random(device, 113, 4, 64), **{n: random(device, 160, 2, 64) for n in "kv"}}
    return tensors, offsets_of([70, 3, 40], device), offsets_of([140, 0, 20], device)


def test_varlen(device):
    tensors, cu_q, cu_k = varlen_inputs(device)

    def ours(q, k, v, **more):
        return fa.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 70, 140, causal=True, **more)

    plain = functools.partial(formula.varlen, cu_q=cu_q, cu_k=cu_k, causal=True)
    assert assert_trains_alike(ours, lambda **x: plain(**x)[0], **tensors)["out"].is_contiguous()
    assert_follows(ours(**tensors, return_attn_probs=True), plain, *tensors.values())


@pytest.mark.parametrize("options", VARIANTS, ids=range(len(VARIANTS)))
def test_every_option_reaches_every_form(options):
    def check(function, plain, tensors, arguments):
        found = function(*arguments, **options, return_attn_probs=True)
        assert_follows(found, functools.partial(plain, **options), *tensors)

    for rows, keys in (9, 20), (20, 9):
        q, k, v = tensors = dense_inputs("cpu", rows, keys).values()
        check(fa.flash_attn_func, formula.dense, tensors, tensors)
        check(fa.flash_attn_kvpacked_func, formula.dense, tensors, (q, torch.stack([k, v], 2)))
    qkv = random("cpu", 3, 20, 3, 4, 64)
    check(fa.flash_attn_qkvpacked_func, formula.dense, qkv.unbind(2), [qkv])

    tensors, cu_q, cu_k = varlen_inputs("cpu")
    (q, k, v), sizes = tensors.values(), (cu_q, cu_k, 70, 140)
    plain = functools.partial(formula.varlen, cu_q=cu_q, cu_k=cu_k)
    check(fa.flash_attn_varlen_func, plain, (q, k, v), (q, k, v, *sizes))
    check(fa.flash_attn_varlen_kvpacked_func, plain, (q, k, v), (q, torch.stack([k, v], 1), *sizes))
    qkv, plain = random("cpu", 113, 3, 4, 64), functools.partial(plain, cu_k=cu_q)
    check(fa.flash_attn_varlen_qkvpacked_func, plain, qkv.unbind(1), (qkv, cu_q, 70))


def test_a_packed_tensor_gets_its_gradient(device):
    qkv = random(device, 2, 70, 3, 4, 64).requires_grad_()
    parts = [x.detach().clone().requires_grad_() for x in qkv.unbind(2)]
    out = fa.flash_attn_qkvpacked_func(qkv, causal=True)
    expected = torch.autograd.grad(fa.flash_attn_func(*parts, causal=True), parts, out)
    assert out.is_contiguous()
    assert torch.equal(torch.autograd.grad(out, qkv, out)[0], torch.stack(expected, 2))


def test_dropout_is_that_of_tv_attention():
    q, k, v = dense_inputs("cpu", 9, 20).values()
    torch.manual_seed(1)
    expected = tv.attention(*(x.transpose(1, 2) for x in (q, k, v)), dropout_p=0.5)
    torch.manual_seed(1)
    assert torch.equal(fa.flash_attn_func(q, k, v, 0.5), expected.transpose(1, 2))


def paged_call(device, q_lengths):
    q, k, v = random(device, sum(q_lengths), 4, 64), *random(device, 2, 12, 16, 2, 64)
    table, lengths = torch.randperm(12, device=device).int().view(3, 4), [64, 17, 30]
    offsets = offsets_of(q_lengths, device), offsets_of(lengths, device)

    most = max(q_lengths)

    def ours(longest=most):
        options = {"causal": True, "return_attn_probs": True, "block_table": table}
        return fa.flash_attn_varlen_func(q, k, v, *offsets, longest, 64, **options)[:2]

    def plain(q, *pools):
        ks, vs = ([x[table[t]].flatten(0, 1)[:n] for t, n in enumerate(lengths)] for x in pools)
        return formula.packed(formula.split(q, offsets[0]), ks, vs, causal=True)

    return ours, plain, (q, k, v)


@pytest.mark.parametrize("q_lengths", [[20, 0, 33], [1, 1, 1]], ids=str)
def test_varlen_with_a_block_table(device, q_lengths):
    ours, plain, tensors = paged_call(device, q_lengths)
    out, lse = found = captured(ours)()
    assert_follows(found, plain, *tensors)
    assert out.is_contiguous() and lse.is_contiguous()


def test_a_sequence_longer_than_max_seqlen_q_is_nan():
    ours, _, _ = paged_call("cpu", [5, 9, 2])
    (out, lse), (expected, _) = ours(longest=5), ours()
    assert out[5:14].isnan().all() and lse[:, 5:14].isnan().all()
    torch.testing.assert_close(out[:5], expected[:5])
    torch.testing.assert_close(out[14:], expected[14:])


def test_pages_have_no_backward():
    ours, _, (q, _, _) = paged_call("cpu", [5, 9, 2])
    q.requires_grad_()
    with pytest.raises(NotImplementedError, match="forward only"):
        ours()[0].sum().backward()


def test_every_form_compiles_whole():
    def run(qkv, offsets, table, longest):
        tokens, pools = qkv.flatten(0, 1), qkv.unbind(2)[1:]
        paged = tokens[:, 0].detach(), *(x.detach() for x in pools), offsets, offsets
        return (
            *fa.flash_attn_qkvpacked_func(qkv, 0.0, None, True, (3, -1), return_attn_probs=True),
            fa.flash_attn_varlen_qkvpacked_func(tokens, offsets, longest, softcap=3.0),
            fa.flash_attn_varlen_func(*paged, longest, longest, block_table=table),
        )

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    qkv, table = random("cpu", 2, 9, 3, 4, 16).requires_grad_(), integers([[1], [0]], "cpu")
    inputs = qkv, offsets_of([9, 7], "cpu"), table, 9
    torch.testing.assert_close(compiled(*inputs), run(*inputs))


X = torch.zeros(1, 4, 2, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: fa.flash_attn_func(X, X, X, 0.1, return_attn_probs=True),
            NotImplementedError,
            "never stored",
        ),
        (lambda: fa.flash_attn_func(X[0], X, X), ValueError, "q must be .batch, length"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=(None, 0)), TypeError, "window_size"),
        (lambda: fa.flash_attn_func(X, X, X, softcap=math.nan), ValueError, "softcap"),
        (lambda: fa.flash_attn_qkvpacked_func(X[None]), ValueError, "length, 3, heads"),
        (
            lambda: fa.flash_attn_varlen_kvpacked_func(X[0], X, X, X, 1, 1),
            ValueError,
            "tokens, 2, heads",
        ),
    ],
)
def test_what_cannot_be_honoured_raises(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_docs_example_runs():
    names, text = {}, (ROOT / "docs/flash_attn.md").read_text()
    exec(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[0], names)
    torch.testing.assert_close(names["last"], names["out"][:, -1:], atol=0.02, rtol=0.02)
