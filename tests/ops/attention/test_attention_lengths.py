"""`q_lengths` and `kv_lengths` in prefill and training."""

import math

import pytest
import torch
from ragged import (
    KERNELS,
    assert_right,
    check_inference,
    check_training_with_lengths,
    filled_past,
    integers,
)
from support import LAYOUTS, captured, qkv

import torch_vidrial as tv

ROWS = [200, 0, 1, 63, 64, 65, 129, 77, 150]
KEYS = [260, 50, 190, 63, 128, 257, 3, 0, 150]


def ragged_call(device, size=64, **shape):
    lengths = {
        "q_lengths": integers(ROWS, device),
        "kv_lengths": integers(KEYS, device, torch.int64),
    }
    return qkv(device, len(ROWS), 4, 200, size, keys=260, key_heads=2, **shape), lengths


@pytest.mark.parametrize(("size", "dtype", "causal"), KERNELS)
@pytest.mark.gpu_cases(2)
def test_each_sequence_trains_as_if_alone(device, size, dtype, causal):
    inputs, lengths = ragged_call(device, size, dtype=dtype)
    check_training_with_lengths(*inputs, causal=causal, return_lse=True, **lengths)


@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths"])
def test_one_side_alone(device, name):
    inputs, lengths = ragged_call(device)
    check_training_with_lengths(*inputs, causal=True, **{name: lengths[name]})


@pytest.mark.emulates(0)
def test_every_feature_together(device):
    inputs, lengths = ragged_call(device)
    check_training_with_lengths(
        *inputs, window=(70, 9), softcap=5.0, dropout_p=0.2, return_lse=True,
        mask=torch.randn(len(ROWS), 1, 200, 260, device=device).bfloat16(),
        sinks=torch.randn(4, device=device), **lengths,
    )  # fmt: skip


@pytest.mark.emulates(0)
def test_a_bool_mask(device):
    inputs, lengths = ragged_call(device)
    mask = torch.rand(200, 260, device=device) < 0.5
    mask[:, 64:192] = False
    check_training_with_lengths(*inputs, mask=mask, **lengths)


def test_lengths_out_of_range_are_clamped(device):
    q, k, v = qkv(device, 4, rows=100)
    lengths = integers([-1, 101, 1 << 32 | 5, -(1 << 32) + 5], device, torch.int64)
    out = tv.attention(q, k, v, causal=True, q_lengths=lengths, kv_lengths=lengths)
    clamped = integers([0, 100, 100, 0], device)
    assert_right(out, q, k, v, causal=True, q_lengths=clamped, kv_lengths=clamped)


def test_what_lies_past_a_length_changes_no_bit(device):
    (q, k, v), lengths = ragged_call(device)
    rows, keys = lengths.values()
    d_out = torch.randn_like(q)

    def run(garbage):
        leaves = [
            filled_past(x, n, garbage).requires_grad_()
            for x, n in ((q, rows), (k, keys), (v, keys))
        ]
        out = tv.attention(*leaves, causal=True, **lengths)
        return out, *torch.autograd.grad(out, leaves, filled_past(d_out, rows, garbage))

    for clean, dirty in zip(run(0), run(math.nan), strict=True):
        assert torch.equal(clean, dirty)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    inputs, lengths = ragged_call(device)
    lengths = {name: x.repeat_interleave(2)[::2] for name, x in lengths.items()}
    check_inference(*map(LAYOUTS[layout], inputs), causal=True, **lengths)


@pytest.mark.emulates(0)
def test_more_sequences_than_a_warp_or_a_grid_holds(device):
    q, k, v = qkv(device, 150, 2, 70)
    lengths = torch.randint(0, 71, (150,), device=device)
    lengths[20:90] = 0
    check_training_with_lengths(q, k, v, causal=True, q_lengths=lengths, kv_lengths=lengths)


def test_no_keys_leave_only_the_live_rows_their_sinks(device):
    q, k, v = qkv(device, rows=20, keys=0)
    sinks = torch.randn(4, device=device)
    check_training_with_lengths(
        q, k, v, sinks=sinks, q_lengths=integers([20, 3], device), return_lse=True
    )


def test_one_graph_trains_at_every_length(device):
    inputs = qkv(device, rows=200)
    lengths, d_out = integers([1, 1], device), torch.randn_like(inputs[0])
    options = {"causal": True, "q_lengths": lengths, "kv_lengths": lengths}

    def step():
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = tv.attention(*leaves, **options)
        return out, *torch.autograd.grad(out, leaves, d_out)

    replay = captured(step)
    for length in (200, 0, 63, 64, 65):
        lengths.copy_(integers([length, length // 2], device))
        found = replay()
        assert all(map(torch.equal, found, step()))
        assert_right(found[0].detach(), *inputs, **options)


@pytest.mark.gpu
def test_offsets_past_16_gigabytes():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB of free memory")
    q, k, v = qkv("cuda", rows=100)
    spread = torch.empty((1 << 33) + k[0].numel() + 64, dtype=k.dtype, device="cuda")
    far = spread.as_strided(k.shape, ((1 << 33) + 64, *k.stride()[1:])).copy_(k)
    check_inference(q, far, v, causal=True, kv_lengths=integers([3, 70], "cuda"))
