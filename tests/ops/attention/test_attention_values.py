"""The forward's results. Tests that take `device` hold the CPU reference to the same judge."""

import math

import pytest
import torch
from devices import by_device, large
from support import LAYOUTS, assert_attention, bottom_right, check_sdpa, edge_lengths, qkv

import torch_vidrial as tv
from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels.configs import ForwardTuning as Tuning
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.attention.params import Params

gpu = pytest.mark.gpu
both_bands = pytest.mark.parametrize("causal", [False, True])


@both_bands
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_usual_shapes(device, dtype, size, causal):
    check_sdpa(*qkv(device, rows=333, size=size, dtype=dtype), is_causal=causal)


@pytest.mark.parametrize(
    ("size", "value_size"),
    [(1, 1), (7, 7), (24, 24), (40, 40), (72, 72), (96, 96), (112, 112), (160, 160), (192, 128),
     (8, 256), (256, 8), (200, 250), (64, 12)],
)  # fmt: skip
@pytest.mark.gpu_cases(6)
def test_head_sizes(device, size, value_size):
    check_sdpa(*qkv(device, size=size, keys=301, value_size=value_size), is_causal=size % 16 == 0)


@both_bands
def test_lengths_around_every_tile_edge(device, causal):
    for rows, keys in edge_lengths(longest=897, random_pairs=30):
        check_sdpa(*qkv(device, 1, 2, rows, keys=keys), is_causal=causal)


@pytest.mark.kernels
@both_bands
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    ("batch", "heads", "rows"),
    [(3, 3, 300), large(37, 7, 300), large(3, 11, 1400), large(1, 2, 9000)],
)
@pytest.mark.emulates(2)
def test_blocks_that_take_many_jobs(device, batch, heads, rows, size, causal):
    check_sdpa(*qkv(device, batch, heads, rows, size), is_causal=causal)


@pytest.mark.parametrize(("heads", "key_heads"), [(8, 2), (10, 2), (7, 1), (21, 3)])
def test_grouped_heads(device, heads, key_heads):
    check_sdpa(*qkv(device, heads=heads, key_heads=key_heads), enable_gqa=True)


def test_causal_alignment(device):
    q = torch.zeros(1, 1, 2, 64, device=device, dtype=torch.bfloat16)
    v = torch.arange(5, device=device, dtype=q.dtype)[:, None].repeat(1, 1, 1, 64)
    top_left = tv.scaled_dot_product_attention(q, v, v, is_causal=True)
    assert top_left[0, 0, :, 0].tolist() == [0, 0.5]
    assert tv.attention(q, v, v, causal=True)[0, 0, :, 0].tolist() == [1.5, 2]


@pytest.mark.parametrize(("rows", "keys"), [(1, 700), (100, 333), (333, 100), (700, 1)])
def test_bottom_right_causal_and_its_log_sum_exp(device, rows, keys):
    q, k, v = qkv(device, rows=rows, keys=keys)
    out, lse = tv.attention(q, k, v, causal=True, return_lse=True)
    assert_attention(out, q, k, v, bottom_right(q, k))
    scores = (q.double() @ k.double().mT / 8).where(bottom_right(q, k), -math.inf)
    torch.testing.assert_close(lse, scores.logsumexp(-1).float(), rtol=0, atol=1e-5)
    assert not out[:, :, : max(rows - keys, 0)].any()


def test_no_keys(device):
    out, lse = tv.attention(*qkv(device, keys=0), return_lse=True)
    assert out.shape == (2, 4, 150, 64) and not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_no_queries(device, shape):
    out, lse = tv.attention(*qkv(device, *shape, keys=9), return_lse=True)
    assert (out.shape, lse.shape) == ((*shape, 64), shape)


@both_bands
@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-42, 1e-10, 4.0, 1e6, -1e30])
def test_scales(device, scale, causal):
    q, k, v = qkv(device, rows=300)
    # Whole numbers make every score exact, so that no rounding decides which key wins.
    q, k = q.round(), k.round()
    out = tv.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
    scores = q.double() @ k.double().mT * scale
    exact = scores.where(bottom_right(q, k) | (not causal), -math.inf).softmax(-1) @ v.double()
    tv.testing.assert_accurate(out, exact=exact, plain=exact.to(out.dtype), inputs=[v])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("offset", [-16384, -256, -8, 8, 256, 16384])
def test_all_scores_far_from_zero(device, offset, dtype):
    q, k, v = qkv(device, rows=400, dtype=dtype)
    q, k = q.round(), k.round()
    q[..., 0], k[..., 0] = 256, offset
    out, lse = tv.attention(q, k, v, return_lse=True)
    scores = q.double() @ k.double().mT / 8
    exact = scores.softmax(-1) @ v.double()
    tv.testing.assert_accurate(out, exact=exact, plain=exact.to(dtype), inputs=[v])
    torch.testing.assert_close(lse, scores.logsumexp(-1).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("slope", [-4, -0.3, -0.04, 0.04, 0.3, 4])
def test_a_maximum_that_keeps_moving(device, slope, dtype):
    q, k, v = qkv(device, 1, 2, rows=70, keys=2000, dtype=dtype)
    q[..., 0], k[..., 0] = 8, slope * (torch.arange(2000, device=device) - 1000)
    check_sdpa(q, k, v)


def test_a_nan_query_spoils_only_its_own_row(device):
    q, k, v = qkv(device, rows=400)
    clean = tv.attention(q, k, v)
    q[0, 1, 17, 3] = math.nan
    out = tv.attention(q, k, v)
    assert out[0, 1, 17].isnan().all()
    out[0, 1, 17] = clean[0, 1, 17]
    assert torch.equal(out, clean)


def test_a_nan_key_is_not_hidden(device):
    q, k, v = qkv(device, rows=400)
    k[0, 1, 17, 3] = math.nan
    out = tv.attention(q, k, v)
    assert out[0, 1].isnan().all() and not out[1].isnan().any()


@both_bands
def test_garbage_around_a_slice_changes_no_bit(device, causal):
    def within(x, filler):
        buffer = x.new_full((2, 4, 300, 64), filler)
        return buffer[:, :, :150, :40].copy_(x)

    inputs = qkv(device, size=40)
    zeros, nans = (
        tv.attention(*(within(x, filler) for x in inputs), causal=causal)
        for filler in (0, math.nan)
    )
    assert torch.equal(zeros, nans)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    for changed in ([0], [1], [2], [0, 1, 2]):
        inputs = [LAYOUTS[layout](x) if i in changed else x for i, x in enumerate(qkv(device))]
        check_sdpa(*inputs)


@gpu
@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 70000), (8193, 16)])
def test_large_counts(batch, heads):
    check_sdpa(*qkv("cuda", batch, heads, rows=1, keys=3))


@gpu
@pytest.mark.parametrize("size", [128, 256])  # one stores through TMA, and one directly
def test_offsets_past_2_to_the_31(size):
    batch = 2**31 // (8 * 128 * size) + 2
    x = torch.randn(batch, 8, 128, size, device="cuda", dtype=torch.bfloat16)
    out = tv.attention(x, x, x)
    for part in (slice(0, 1), slice(-3, None)):
        assert_attention(out[part], x[part], x[part], x[part])


@gpu
def test_queries_are_in_registers_before_their_stage_is_refilled():
    """Short jobs make the producer wait at that stage. With no fence, about 3% of calls differ."""
    if not jit.target_of(0).hopper:
        pytest.skip("the race is with TMA")
    p = Params(*qkv("cuda", 37, 7, 300, 128), causal=True)
    tuning = Tuning(stages=3, queries_in_registers=True, staged_output=False)
    first = forward.run_with(tuning, p)[0]
    differ = [(forward.run_with(tuning, p)[0] != first).any() for _ in range(2000)]
    assert not torch.stack(differ).any()


@pytest.mark.kernels
@both_bands
@pytest.mark.parametrize("size", [64, 128, 256])
def test_repeats_give_the_same_bits(device, size, causal):
    q, k, v = qkv(device, *by_device(device, (5, 13, 900), (1, 3, 300)), size)
    first = tv.attention(q, k, v, causal=causal)
    assert all(
        torch.equal(tv.attention(q, k, v, causal=causal), first)
        for _ in range(by_device(device, 200, 3))
    )
