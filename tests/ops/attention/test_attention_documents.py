"""The op's `documents`, which the transformers back end passes in place of a mask."""

import math
import random

import pytest
import torch
from support import assert_trains_alike, plain_attention, qkv

from torch_vidrial.ops.attention.op import op


def bounds_of(numbers):
    sides = (torch.searchsorted(numbers, numbers, right=x, out_int32=True) for x in (False, True))
    return torch.stack(list(sides), 2)


def check_random_call(device, seed, causal, padded, window):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    keys = chance.randint(70, 600)
    rows = chance.choice([keys, keys, chance.randint(20, keys), keys + 70])
    starts = torch.rand(2, keys, device=device) < chance.choice([0.004, 0.02, 0.3])
    numbers = starts.cumsum(1)
    at = torch.arange(keys - rows, keys, device=device)
    same = (numbers[:, None, at.clamp(min=0), None] == numbers[:, None, None]) & (at >= 0)[:, None]
    live = torch.rand(2, 1, 1, keys, device=device) < 0.9 if padded else None
    left = chance.randrange(200) if window else None

    def ours(q, k, v):
        return op(q, k, v, causal=causal, mask=live, left=left, documents=bounds_of(numbers))[0]

    def formula(q, k, v):
        mask = same & live if padded else same
        return plain_attention(q, k, v, causal=causal, mask=mask, window=(left, None))

    inputs = qkv(device, rows=rows, keys=keys, key_heads=2)
    assert_trains_alike(ours, formula, **dict(zip("qkv", inputs, strict=True)))


@pytest.mark.parametrize(
    ("causal", "padded", "window"),
    [(True, True, True), (True, False, False), (False, False, False)],
)
@pytest.mark.gpu_cases(1)
@pytest.mark.emulates(0)
def test_random_documents(device, causal, padded, window):
    for seed in range(20 if device == "cuda" else 4):
        check_random_call(device, seed, causal, padded, window)


@pytest.mark.kernels
@pytest.mark.emulates(0)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.gpu_cases(1)
def test_random_documents_in_the_fused_backward(device, fused_backward, padded):
    for seed in range(20 if device == "cuda" else 4):
        check_random_call(device, seed, True, padded, window=padded)


@pytest.mark.kernels
@pytest.mark.emulates(0)
def test_other_documents_are_never_loaded(device):
    q, k, v = qkv(device, rows=128, keys=2048)
    bounds = bounds_of(torch.arange(2048, device=device)[None] // 1900)
    clean = op(q, k, v, causal=True, documents=bounds)[0]
    k[:, :, :1536] = v[:, :, :1536] = math.nan
    assert torch.equal(op(q, k, v, causal=True, documents=bounds)[0], clean)


@pytest.mark.parametrize("bounds", [torch.zeros(2, 150, 2), torch.zeros(2, 149, 2).int()])
def test_bad_bounds_are_named(bounds):
    with pytest.raises(ValueError, match="documents must be"):
        op(*qkv("cpu"), documents=bounds)
