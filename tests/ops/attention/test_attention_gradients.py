"""The backward with no mask. Tests that take `device` hold the CPU reference to the same judge."""

import math

import pytest
import torch
from devices import by_device, on_kernels
from support import (
    LAYOUTS,
    check_sdpa_training,
    check_training,
    edge_lengths,
    kernels_launched,
    peak_bytes,
    qkv,
    results_and_gradients,
)

import torch_vidrial as tv
from torch_vidrial.ops.attention import reference, remainders
from torch_vidrial.runtime import replay

gpu = pytest.mark.gpu
both_bands = pytest.mark.parametrize("causal", [False, True])


@pytest.mark.parametrize(
    ("size", "dtype", "causal"),
    [(size, torch.bfloat16, causal) for size in (64, 128, 256) for causal in (False, True)]
    + [(64, torch.float16, True), (128, torch.float16, False), (256, torch.float16, True)],
)
@pytest.mark.emulates(0)
def test_usual_shapes(device, size, dtype, causal):
    check_sdpa_training(*qkv(device, rows=333, size=size, dtype=dtype), is_causal=causal)


@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 1), (7, 7), (40, 40), (72, 72), (192, 128), (8, 256), (200, 250)]
)
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(4)
def test_head_sizes(device, size, value_size):
    inputs = qkv(device, size=size, keys=301, value_size=value_size)
    check_sdpa_training(*inputs, is_causal=size % 16 == 0)


@both_bands
@pytest.mark.emulates(0)
def test_lengths_around_every_tile_edge(device, causal):
    for rows, keys in edge_lengths(longest=641, random_pairs=20):
        check_sdpa_training(*qkv(device, 1, 2, rows, keys=keys), is_causal=causal)


@pytest.mark.kernels
@both_bands
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.emulates(2)
def test_blocks_that_take_many_jobs(device, size, causal):
    for batch, heads, rows in by_device(
        device, [(37, 7, 300), (3, 11, 1400), (1, 2, 5000)], [(3, 3, 300)]
    ):
        check_sdpa_training(*qkv(device, batch, heads, rows, size), is_causal=causal)


@both_bands
@pytest.mark.parametrize(
    ("batch", "heads", "key_heads"), [(2, 10, 2), (2, 7, 1), (20, 12, 2), (50, 6, 3)]
)  # on a GPU, the groups of the smaller batches are shared among blocks
@pytest.mark.emulates(0)
def test_grouped_heads(device, batch, heads, key_heads, causal):
    inputs = qkv(device, batch, heads, rows=70, keys=140, key_heads=key_heads)
    check_sdpa_training(*inputs, is_causal=causal, enable_gqa=True)


@pytest.mark.parametrize(("rows", "keys"), [(1, 700), (100, 333), (333, 100), (700, 1)])
@pytest.mark.emulates(0)
def test_bottom_right_causal_and_its_log_sum_exp(device, rows, keys):
    inputs = qkv(device, rows=rows, keys=keys, key_heads=2)
    found = check_training(*inputs, causal=True, return_lse=True)
    assert not found["d_q"][:, :, : max(rows - keys, 0)].any()


def test_the_log_sum_exp_alone(device):
    q, k, v = (x.requires_grad_() for x in qkv(device))
    lse = tv.attention(q, k, v, return_lse=True)[1]
    d_q, d_v = torch.autograd.grad(lse.sum(), (q, v))
    exact = (q.double() @ k.double().mT / 8).softmax(-1) @ k.double() / 8
    torch.testing.assert_close(d_q.double(), exact, rtol=0, atol=2e-3)
    assert not d_v.any()


def test_an_empty_row_ignores_the_gradient_of_its_log_sum_exp(device):
    q, k, v = (x.requires_grad_() for x in qkv(device, rows=9, keys=4))
    lse = tv.attention(q, k, v, causal=True, return_lse=True)[1]
    upstream = torch.ones_like(lse).where(lse.isfinite(), math.nan)
    assert all(x.isfinite().all() for x in torch.autograd.grad(lse, (q, k, v), upstream))


@pytest.mark.parametrize("wanted", [[0], [1], [2], [0, 2]])
@pytest.mark.parametrize("size", [64, 256])
def test_only_some_inputs_need_gradients(device, size, wanted):
    inputs = qkv(device, size=size)

    def gradients(positions):
        leaves = [x.detach().requires_grad_(i in positions) for i, x in enumerate(inputs)]
        tv.attention(*leaves).square().sum().backward()
        return [leaves[i].grad for i in wanted]

    torch.testing.assert_close(gradients(wanted), gradients([0, 1, 2]), rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "keys"), [((0, 4, 5), 9), ((2, 4, 0), 9), ((2, 4, 5), 0)])
def test_empty_inputs(device, shape, keys):
    inputs = [x.requires_grad_() for x in qkv(device, *shape, keys=keys)]
    for x, gradient in zip(
        inputs, torch.autograd.grad(tv.attention(*inputs).sum(), inputs), strict=True
    ):
        assert gradient.shape == x.shape and not gradient.any()


@both_bands
@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-10, 4.0])
def test_scales(device, scale, causal):
    check_training(*qkv(device, rows=300), causal=causal, scale=scale)


@pytest.mark.parametrize("offset", [-16384, -256, 256, 16384])
@pytest.mark.emulates(0)
def test_all_scores_far_from_zero(device, offset):
    """One float32 log-sum-exp would not be exact enough to recompute these weights."""
    q, k, v = qkv(device, rows=400)
    q, k = q.round(), k.round()  # so that every score is exact
    q[..., 0] = k[..., 0] = 0
    near = results_and_gradients(
        tv.attention, {"q": q, "k": k, "v": v}, wide=not on_kernels(device)
    )
    q[..., 0], k[..., 0] = 256, offset
    far = results_and_gradients(tv.attention, {"q": q, "k": k, "v": v})
    for name in ("d_q", "d_k", "d_v"):
        assert far[name].isfinite().all()
        error = (far[name] - near[name])[..., 1:].norm() / near[name][..., 1:].norm()
        assert error < 0.006, name


@pytest.mark.parametrize(
    ("size", "dtype", "causal"),
    [(64, torch.bfloat16, False), (128, torch.bfloat16, True), (128, torch.float16, False)],
)
@pytest.mark.parametrize("offset", [1, 4, 30])
def test_keys_and_values_with_something_in_common(device, offset, size, dtype, causal):
    """The error of a rounded output would reach d_q whole, times the keys' 8."""
    q, k, v = qkv(device, 1, 2, 200, size, keys=4000 if device == "cuda" else 1000, dtype=dtype)
    k[..., 0] = 8
    check_training(q, k, v + offset, causal=causal)


@pytest.mark.parametrize(
    ("size", "dtype"), [(64, torch.bfloat16), (64, torch.float16), (7, torch.bfloat16)]
)
def test_the_remainder_restores_seven_more_bits(device, size, dtype):
    q, k, v = qkv(device, keys=4, size=size, dtype=dtype)
    out, _, _, remainder = torch.ops.vidrial.attention(q * 0, k, v, for_backward=True)
    eps, mean = torch.finfo(dtype).eps, v.float().mean(2, keepdim=True).expand(out.shape)
    restored = remainders.restored(out, remainder)
    assert remainder.any()
    torch.testing.assert_close(restored, mean, rtol=eps / 255, atol=1e-7)


def test_the_formula_trains_in_linear_memory(monkeypatch):
    def gradients():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            out = tv.attention(*inputs, causal=True)
        return sum(sizes), torch.autograd.grad(out, inputs, out)

    inputs = [x.requires_grad_() for x in qkv("cpu", 1, 2, 300, 8, dtype=torch.float64)]
    _, at_once = gradients()
    monkeypatch.setattr(reference, "_MOST_SCORES_ON_CPU", 30_000)
    saved, by_blocks = gradients()
    assert saved <= 4 * inputs[0].numel()
    torch.testing.assert_close(by_blocks, at_once)


@pytest.mark.parametrize("scale", [1e6, -1e30])
@pytest.mark.emulates(0)
def test_a_huge_scale_sends_the_gradient_to_the_winners(device, scale):
    q, k, v = qkv(device, rows=200)
    inputs = {"q": q.round(), "k": k.round(), "v": v}
    ours = results_and_gradients(lambda **x: tv.attention(**x, scale=scale), inputs)
    exact = results_and_gradients(lambda q, k, v: (q @ k.mT * scale).softmax(-1) @ v, inputs, True)
    for name in ("d_q", "d_k", "d_v"):
        error = (ours[name] - exact[name]).norm() / exact[name].norm()
        assert error < 0.01, name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    inputs, upstream = [LAYOUTS[layout](x) for x in qkv(device)], LAYOUTS[layout](qkv(device)[0])

    def gradients(arrange):
        leaves = [arrange(x).detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(tv.attention(*leaves), leaves, arrange(upstream))

    dense = gradients(lambda x: x.clone(memory_format=torch.contiguous_format))
    exactly = {"rtol": 0, "atol": 0} if on_kernels(device) else {"rtol": 0.02, "atol": 0.01}
    torch.testing.assert_close(gradients(lambda x: x), dense, **exactly)


def test_gradients_are_laid_out_like_their_inputs(device):
    inputs = [LAYOUTS["heads inside length"](x).requires_grad_() for x in qkv(device, key_heads=2)]
    gradients = torch.autograd.grad(tv.attention(*inputs).sum(), inputs)
    assert [x.stride() for x in gradients] == [x.stride() for x in inputs]


@gpu
@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 70000), (8193, 16)])
def test_large_counts(batch, heads):
    check_sdpa_training(*qkv("cuda", batch, heads, rows=1, keys=3, size=128))


@gpu
def test_offsets_past_2_to_the_31():
    def gradient(x):
        q = x.detach().requires_grad_()
        d_q, d_k = torch.autograd.grad(tv.attention(q, k := q.view_as(q), x), (q, k), x)
        return d_q[-2:].clone(), d_k[-2:].clone()

    x = torch.randn(2**31 // (8 * 128 * 128) + 2, 8, 128, 128, device="cuda", dtype=torch.bfloat16)
    torch.testing.assert_close(gradient(x), gradient(x[-2:]), rtol=0.02, atol=0.05)


@pytest.mark.kernels
@both_bands
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.gpu_cases(2)
def test_repeats_give_the_same_bits(device, size, causal):
    batch, heads, rows, runs = by_device(device, (5, 14, 900, 50), (1, 4, 300, 3))
    inputs = [
        x.requires_grad_() for x in qkv(device, batch, heads, rows, size, key_heads=heads // 2)
    ]
    out = tv.attention(*inputs, causal=causal)
    first, *repeats = (
        torch.autograd.grad(out, inputs, out, retain_graph=True) for _ in range(runs)
    )
    assert all(all(map(torch.equal, first, again)) for again in repeats)


@gpu
@pytest.mark.parametrize("size", [64, 128])
def test_short_jobs_do_not_race_with_the_producer(size):
    inputs = [x.requires_grad_() for x in qkv("cuda", 37, 7, 300, size)]
    out = tv.attention(*inputs, causal=True)

    def gradients():
        return torch.cat(torch.autograd.grad(out, inputs, out, retain_graph=True))

    first = gradients()
    assert not torch.stack([(gradients() != first).any() for _ in range(500)]).any()


@gpu
def test_training_takes_three_launches_and_linear_memory(monkeypatch):
    def step(length):
        x = torch.randn(1, length, 3, 2, 128, device="cuda", dtype=torch.bfloat16)
        inputs = [part.requires_grad_() for part in x.permute(2, 0, 3, 1, 4)]

        def train():
            out = tv.attention(*inputs, causal=True)
            torch.autograd.grad(out, inputs, out)

        return train, peak_bytes(train) / inputs[0].nbytes

    assert step(131072)[1] < 6.6  # a fused pass adds the float32 sums of the queries' gradient
    monkeypatch.setenv("TORCH_VIDRIAL_BACKWARD", "two_pass")
    replay.forget_all()
    (train, short), (_, long) = step(4096), step(131072)
    replay.forget_all()
    assert 4.5 < short < 4.6 and 4.5 < long < 4.6  # the output, its remainder and three gradients
    passes = ["vidrial_attention_gradients"] * 2
    assert kernels_launched(train) == ["vidrial_attention", *passes]
