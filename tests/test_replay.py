"""A call that differs from an earlier one only in its addresses repeats that one's launches."""

import dataclasses
import threading

import pytest
import torch
from support import assert_attention, check_sdpa, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.deltas import with_deltas
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.tuning import replay

gpu = pytest.mark.gpu


@pytest.fixture
def planned(monkeypatch):
    """The launches that have come from Python, and so not from a replay."""
    replay.forget_all()
    launches, launch = [], jit.Launcher.__call__
    monkeypatch.setattr(jit.Launcher, "__call__", lambda *a: launches.append(a[0]) or launch(*a))
    return launches


def trained(attend, q, k, v):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return [out, *torch.autograd.grad(out, leaves, out.detach())]


def lengths():
    return torch.randint(1, 150, (2,), device="cuda")


def attend_masked(q, k, v, mask):
    return trained(lambda *x: tv.attention(*x, mask=mask), q, k, v)


CALLS = {
    "forward": (lambda: qkv("cuda"), lambda *x: tv.attention(*x, causal=True, return_lse=True)),
    "tickets": (
        lambda: qkv("cuda", 48, 8),
        lambda *x: trained(lambda *y: tv.attention(*y, causal=True), *x),
    ),
    "training": (lambda: qkv("cuda"), lambda *x: trained(tv.attention, *x)),
    "mask": (
        lambda: [*qkv("cuda"), torch.rand(2, 1, 150, 150, device="cuda") < 0.5],
        attend_masked,
    ),
    "decode": (
        lambda: [*qkv("cuda", rows=1, keys=150, key_heads=2), lengths()],
        lambda q, k, v, n: [tv.attention(q, k, v, kv_lengths=n)],
    ),
    "matmul": (
        lambda: [*torch.randn(2, 64, 1024, device="cuda").bfloat16(), lengths()[0]],
        lambda a, b, k: [tv.matmul(a, b.mT, k=k)],
    ),
}


@gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_equals_a_planned_call(name, planned):
    make, call = CALLS[name]
    first, second = make(), make()
    earlier = call(*first)
    kept = [x.clone() for x in earlier]
    planned.clear()
    repeated = call(*second)
    assert not planned
    replay.forget_all()
    for ours, expected in zip(repeated, call(*second), strict=True):
        assert torch.equal(ours, expected) and ours.stride() == expected.stride()
    assert planned and all(map(torch.equal, earlier, kept))


@gpu
def test_inputs_that_were_one_tensor_may_be_several(planned):
    q, k, v = qkv("cuda")
    for inputs in [(q, q, q), (q, k, k), (q, k, v), (k, v, k), (v, v, v)]:
        check_sdpa(*inputs)
    assert len(planned) == 4


@gpu
def test_every_number_and_layout_tells_calls_apart():
    q, k, v = qkv("cuda")
    shifted = torch.randn(k.numel() + 1, device="cuda").bfloat16()[1:].view_as(k)
    by_length = k.transpose(1, 2).contiguous().transpose(1, 2)
    for _ in range(2):
        for keys in (k, shifted, by_length):
            for options in [{}, {"is_causal": True}, {"scale": 0.5}, {"scale": -0.5}]:
                check_sdpa(q, keys, v, **options)
        check_sdpa(q.half(), k.half(), v.half())
        check_sdpa(q[:, :, :100], k, v)
        q, k = k.clone(), q.clone()
        shifted.normal_()
    with pytest.raises(ValueError, match="one device"):
        tv.attention(q, k.cpu(), v)


@gpu
def test_a_zeroed_gradient_is_not_replayed():
    q, k, v = qkv("cuda")
    bias = torch.randn(2, 4, 150, 150, device="cuda", dtype=q.dtype, requires_grad=True)
    found = []
    for _ in range(3):
        tv.testing.poison_free_memory()
        found += torch.autograd.grad(tv.attention(q, k, v, mask=bias), bias, q)
    assert found[0].any() and torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


@gpu
def test_a_repeated_result_keeps_its_padding():
    out, saved = qkv("cuda")[0], torch.zeros(2, 4, 2, 150, device="cuda")
    output = out, out.char(), torch.finfo(out.dtype).eps
    for _ in range(2):
        statistics = with_deltas(*output, out, None, saved)
        assert statistics.untyped_storage().nbytes() == 2 * 4 * 3 * 152 * 4


@gpu
def test_a_replay_follows_the_stream_and_the_thread():
    q, k, v = qkv("cuda")
    tv.attention(q, k, v)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results.append(tv.attention(q, k, v))
    v.normal_()
    graph.replay()
    thread = threading.Thread(target=lambda: results.append(tv.attention(q, k, v)))
    thread.start()
    thread.join()
    assert len(results) == 2
    for out in results:
        assert_attention(out, q, k, v)


def test_a_kernel_that_mutates_cannot_be_repeatable():
    with pytest.raises(ValueError, match="cannot be repeatable"):
        dataclasses.replace(forward.definition, mutates=("q",))
