"""PyTorch's flash attention ops on our kernels. With no GPU, they are overridden for the CPU."""

import functools

import flash_formula as formula
import pytest
import torch
import torch.nn.functional as F
from flash_formula import assert_follows, random
from ragged import integers, offsets_of
from support import LAYOUTS, assert_trains_alike, kernels_launched
from torch.nn import attention
from torch.nn.attention import varlen

from torch_vidrial.integrations import aten_flash
from torch_vidrial.ops.attention import remainders

pytestmark = pytest.mark.emulates(0)
aten = torch.ops.aten
needs_pages = pytest.mark.skipif(
    not hasattr(varlen, "varlen_attn_out"), reason="this PyTorch's ops take no pages"
)


@pytest.fixture
def active(device):
    if device == "cuda":
        attention.activate_flash_attention_impl("vidrial")
        yield device
        attention.restore_flash_attention_impl()
    else:
        override = aten_flash.Override("CPU")
        yield device
        override.remove()


def overridden():
    dump = torch._C._dispatch_dump("aten::_flash_attention_backward")
    return any(line.startswith("CUDA:") and "Register" not in line for line in dump.splitlines())


def test_it_is_listed_and_changes_nothing_until_activated():
    assert "vidrial" in attention.list_flash_attention_impls() and not overridden()
    attention.activate_flash_attention_impl("vidrial")
    try:
        assert attention.current_flash_attention_impl() == "vidrial" and overridden()
    finally:
        attention.restore_flash_attention_impl()
    assert not overridden()


def dense_inputs(device, rows=70, keys=150):
    return {
        "q": random(device, 2, rows, 4, 64),
        **{n: random(device, 2, keys, 2, 64) for n in "kv"},
    }


def dense(q, k, v, dropout_p=0.0, causal=True, **named):
    sizes = q.shape[1], k.shape[1]
    return aten._flash_attention_forward(
        q, k, v, None, None, *sizes, dropout_p, causal, False, **named
    )


def sdpa(q, k, v):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = aten._scaled_dot_product_flash_attention(*heads_first, is_causal=True)
    return out.transpose(1, 2), lse


def check_training(ours, plain, tensors):
    assert_trains_alike(lambda **x: ours(**x)[0], lambda **x: plain(**x)[0], **tensors)
    assert_follows(ours(**tensors), plain, *tensors.values())


@pytest.mark.emulates(1)
@pytest.mark.parametrize(("op", "rows"), [(sdpa, 190), (dense, 70), (dense, 2)])
def test_dense(active, op, rows):
    check_training(op, functools.partial(formula.dense, causal=True), dense_inputs(active, rows))


@pytest.mark.not_emulated
@pytest.mark.parametrize("device", ["cpu"])
def test_a_window_and_a_scale(active):
    ours = functools.partial(
        dense, causal=False, scale=0.2, window_size_left=9, window_size_right=2
    )
    plain = functools.partial(formula.dense, softmax_scale=0.2, window_size=(9, 2))
    check_training(ours, plain, dense_inputs(active))


def test_the_gradient_of_the_log_sum_exp():
    """PyTorch's ops pass it from 2.16 on."""
    inputs = [x.requires_grad_() for x in dense_inputs("cpu").values()]
    with torch.no_grad():
        out, lse, state, unused, _ = aten_flash.forward(
            *inputs, None, None, 70, 150, 0.0, True, False
        )
    upstream = torch.randn_like(out), 10 * torch.randn_like(lse)
    rest = None, None, 70, 150, 0.0, True, state, unused
    found = aten_flash.backward(upstream[0], *inputs, out, lse, *rest, grad_logsumexp=upstream[1])
    exact = formula.dense(*(x.double() for x in inputs), causal=True)
    expected = torch.autograd.grad(exact, inputs, [x.double() for x in upstream])
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def varlen_inputs(device):
    tensors = {"q": random(device, 113, 2, 64), **{n: random(device, 160, 2, 64) for n in "kv"}}
    return tensors, offsets_of([70, 3, 40], device), offsets_of([140, 0, 20], device)


def test_varlen_attn(active):
    tensors, cu_q, cu_k = varlen_inputs(active)

    def ours(q, k, v):
        named = {"window_size": (-1, 0), "return_aux": varlen.AuxRequest(lse=True)}
        return varlen.varlen_attn(q, k, v, cu_q, cu_k, 70, 140, **named)

    plain = functools.partial(formula.varlen, cu_q=cu_q, cu_k=cu_k, causal=True)
    check_training(ours, plain, tensors)


def test_seqused_k(active):
    (tensors, cu_q, cu_k), used = varlen_inputs(active), [77, 0, 20]

    def plain(q, *rest):
        ks, vs = ([y[:n] for y, n in zip(formula.split(x, cu_k), used, strict=True)] for x in rest)
        return formula.packed(formula.split(q, cu_q), ks, vs, causal=True)

    arguments = *tensors.values(), cu_q, cu_k, 70, 140, 0.0, True, False
    found = aten._flash_attention_forward(*arguments, seqused_k=integers(used, active))
    assert_follows(found, plain, *tensors.values())


@needs_pages
def test_pages_and_an_output_that_is_given(active):
    q, k, v = random(active, 25, 2, 64), *random(active, 2, 4, 16, 2, 64)
    cu_q, table, used = offsets_of([20, 5], active), integers([[3, 1], [0, 2]], active), [32, 19]

    def plain(q, *pools):
        ks, vs = ([x[table[b]].flatten(0, 1)[: used[b]] for b in (0, 1)] for x in pools)
        return formula.packed(formula.split(q, cu_q), ks, vs, causal=True)

    out = torch.empty_like(q)
    _, lse = varlen.varlen_attn_out(
        out, q, k, v, cu_q, None, 20, 32, window_size=(-1, 0), block_table=table,
        seqused_k=integers(used, active), return_aux=varlen.AuxRequest(lse=True),
    )  # fmt: skip
    assert_follows((out, lse), plain, q, k, v)


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_the_backward_takes_the_merged_results_of_ring_attention(active):
    q, k, v = dense_inputs(active).values()
    d_out, (out, lse, state, unused, _) = torch.randn_like(q), dense(q, k, v, causal=False)

    def gradients(k, v):
        rest = None, None, 70, k.shape[1], 0.0, False, state, unused
        return aten._flash_attention_backward(d_out, q, k, v, out, lse, *rest)

    halves = [gradients(k[:, own], v[:, own]) for own in (slice(64), slice(64, None))]
    d_q, d_k, d_v = zip(*halves, strict=True)
    merged = sum(d_q), torch.cat(d_k, 1), torch.cat(d_v, 1)
    torch.testing.assert_close(merged, gradients(k, v), atol=0.01, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_backward_takes_the_output_as_exact(dtype):
    out = torch.randn(1, 2, 9, 16).to(dtype)
    *_, remainder = aten_flash._saved(out, torch.zeros(1, 2, 9))
    assert torch.equal(remainders.restored(out, remainder), out.float())


def test_the_backward_drops_what_the_forward_did(active):
    """With the identity for values, the output is the dropped weights."""
    q, k = torch.zeros(2, 2, 64, 2, 64, device=active, dtype=torch.bfloat16)
    v = torch.eye(64).to(q)[:, None].repeat(2, 1, 2, 1).requires_grad_()
    out = dense(q, k, v, 0.5, causal=False)[0]
    assert 0.45 < (out == 0).float().mean() < 0.55 and not torch.equal(out[0], out[1])
    assert not torch.equal(out, dense(q, k, v, 0.5, causal=False)[0])
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.transpose(1, 3))


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("layout", [None, "heads inside length", "length first", "every other row"])
def test_results_have_the_layouts_that_pytorch_promises(active, layout):
    def run(q, k, v):
        forward = aten._scaled_dot_product_flash_attention(q, k, v)
        out, lse, _, _, rows, keys, state, unused, _ = forward
        backward = aten._scaled_dot_product_flash_attention_backward(
            out, q, k, v, out, lse, None, None, rows, keys, 0.0, False, state, unused
        )
        described = (x for x in (*forward, *backward) if x is not None)
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in described]

    for heads in 1, 4:
        inputs = [
            LAYOUTS.get(layout, torch.clone)(random("cpu", 2, heads, n, 8)) for n in (5, 7, 7)
        ]
        metas = (
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs
        )
        assert run(*inputs) == run(*metas)


def test_what_cannot_be_honoured_raises_and_never_falls_back(active, lenient):
    q, k, v = dense_inputs(active).values()
    used, slopes = integers([5, 5], active), torch.ones(4, device=active)
    calls = {
        "not torch.float64": lambda: dense(q.double(), k.double(), v.double()),
        "alibi_slopes": lambda: dense(q, k, v, alibi_slopes=slopes),
        "neither gradients": lambda: dense(q.clone().requires_grad_(), k, v, seqused_k=used),
        "differ in head size": lambda: dense(q, k, v[..., :32]),
        "never stored": lambda: aten_flash.sdpa_forward(q, q, q, return_debug_mask=True),
        "num_splits": lambda: aten_flash.forward(q, k, v, None, None, 1, 1, 0, 0, 0, num_splits=1),
    }
    for words, call in calls.items():
        with pytest.raises(RuntimeError, match=words):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_runs_our_kernels(active, compiled):
    def ours(q, k, v):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    ours = torch.compile(ours, fullgraph=True) if compiled else ours
    tensors = dense_inputs("cuda", 150)
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        assert_trains_alike(ours, lambda **x: formula.dense(**x, causal=True)[0], **tensors)
        leaves = [x.requires_grad_() for x in tensors.values()]
        names = kernels_launched(lambda: ours(*leaves).sum().backward())
    assert sum("vidrial_attention" in name for name in names) == 3
    assert not any("pytorch_flash" in name for name in names)
