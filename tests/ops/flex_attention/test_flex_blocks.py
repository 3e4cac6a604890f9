"""The kinds of a mask's blocks: from a mask_mod alone, and from PyTorch's BlockMask."""

import math

import pytest
import torch
import torch.nn.functional as F
from devices import by_device, on_kernels
from mods import by_head, check_training, formula, indices, random_mask, variants
from support import peak_bytes, qkv
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, noop_mask

import torch_vidrial as tv
from torch_vidrial import tracing
from torch_vidrial.ops.flex_attention import bands, block_mask


def check_kinds(mask_mod, shape, device):
    q, k = (torch.empty(*shape[:2], n, 1, device=device) for n in shape[2:])
    traced = tracing.trace(mask_mod, "mask_mod", "iiii", torch.bool, q)
    found = block_mask.kinds_of(traced, block_mask.Lists(), q, k)
    kept = mask_mod(*indices(shape, device))
    keeps, alters = (F.max_pool2d(x.float(), 64, ceil_mode=True) for x in (kept, ~kept))
    assert found.expand_as(keeps).equal((keeps + 2 * alters).byte())
    return found


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(3))
def test_random_masks(device, seed):
    length = by_device(device, 2100, 400)
    check_kinds(random_mask(seed, 12, length, device), (2, 12, length - 70, length), device)


@pytest.mark.kernels
def test_values_that_bounds_cannot_hold(device):
    times = torch.arange(300.0, device=device)
    times[[70, 140]] = torch.tensor([math.nan, math.inf], device=device)
    large = 2**62 + torch.arange(300, device=device)
    small = (torch.arange(300, device=device) // 2).to(torch.uint8)
    masks = [
        lambda b, h, q, kv: times[q] - times[kv] < 500,
        lambda b, h, q, kv: times[q] != times[kv] + 1000,
        lambda b, h, q, kv: large[q] >= large[kv],
        lambda b, h, q, kv: large[q] + large[kv] > 0,
        lambda b, h, q, kv: small[q] - small[kv] < 160,
        lambda b, h, q, kv: (q - kv).bfloat16() < 257,
        lambda b, h, q, kv: ((q - kv) / 400).long() == 0,
        lambda b, h, q, kv: (q - kv + 63).bool(),
    ]
    check_kinds(by_head(masks, 1), (1, len(masks), 300, 300), device)


@pytest.mark.emulates(0)
def test_a_mask_is_found_once_for_the_heads_that_share_it(device):
    found = check_kinds(variants(4, 1100, device)["documents"][1], (2, 4, 1100, 1100), device)
    assert found.shape == (2, 1, 18, 18)


@pytest.mark.parametrize("size", [(64, 128), 256, 128, 64, (96, 48)])
@pytest.mark.gpu_cases(2)
@pytest.mark.emulates(0)
def test_block_sizes(device, size):
    score_mod, mask_mod, learned = variants(4, 330, device)["all"]
    mask = create_block_mask(mask_mod, 2, 4, 330, 330, device, BLOCK_SIZE=size)
    check_training(*qkv(device, rows=330, key_heads=2), score_mod, mask_mod, mask, **learned)


def test_the_lists_overrule_the_function_and_empty_blocks_are_not_read(device):
    score_mod, mask_mod, learned = variants(4, 330, device)["all"]
    kinds = torch.randint(3, (2, 1, 6, 6), device=device)  # hidden, partial or full
    kinds[..., 2:4] = 0

    def listed(kind):
        chosen = kinds == kind
        return chosen.sum(-1).int(), chosen.int().argsort(descending=True).int()

    def meaning(b, h, q, kv):
        kind = kinds[b, 0, q // 64, kv // 64]
        return (kind == 2) | (kind == 1) & mask_mod(b, h, q, kv)

    mask = BlockMask.from_kv_blocks(*listed(1), *listed(2), 64, mask_mod, (330, 330))
    q, k, v = qkv(device, rows=330, key_heads=2)
    found = check_training(q, k, v, score_mod, meaning, mask, **learned)
    if on_kernels(device):
        k[:, :, 192] = v[:, :, 192] = math.nan
        table = learned["table"].requires_grad_()
        out = tv.flex_attention(q, k, v, lambda *x: score_mod(*x, table), mask, enable_gqa=True)
        torch.testing.assert_close(out, found["out"])


def test_a_list_s_numbers_may_be_out_of_range(device):
    q, k = (torch.empty(1, 1, 200, 1, device=device) for _ in "qk")
    counts = torch.tensor([[[99, -5]]], dtype=torch.int32, device=device)
    cols = torch.tensor([[[[-1, 2**31 - 1, 1], [0, 1, 0]]]], dtype=torch.int32, device=device)
    traced = tracing.trace(lambda b, h, q, kv: q >= 0, "mask_mod", "iiii", torch.bool, q)
    found = block_mask.kinds_of(traced, block_mask.Lists(counts, cols, None, None, 2, 2), q, k)
    assert found[0, 0].tolist() == [[2, 2, 1, 1]] * 2 + [[2] * 4] * 2


@pytest.mark.gpu
def test_no_tensor_has_the_size_of_the_scores():
    length = 1 << 17
    q, k, v = qkv("cuda", 1, 1, length, 128)
    ids = torch.arange(2 * length, device="cuda").view(2, -1) // 1000

    def run():
        return tv.flex_attention(
            q, k, v, mask_mod=lambda b, h, q, kv: (ids[b, q] == ids[b, kv]) & (q >= kv)
        )

    assert peak_bytes(run) < 1.2 * q.nbytes
    last = [x[:, :, -(length % 1000) :] for x in (q, k, v, run())]
    torch.testing.assert_close(last[3], tv.attention(*last[:3], causal=True), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("mask_mod", "band"),
    [
        (lambda b, h, q, kv: q >= kv, (True, None, 0)),
        (lambda b, h, q, kv: kv < q + 41, (True, None, 40)),
        (lambda b, h, q, kv: (q - kv).abs() < 9, (True, 8, 8)),
        (lambda b, h, q, kv: abs(kv - q - 3) <= 9, (True, 6, 12)),
        (lambda b, h, q, kv: (q + 40 >= kv) & (q + 40 - kv < 7), (False, 6, 0)),
        (
            and_masks(lambda b, h, q, kv: -kv > -q - 5, lambda b, h, q, kv: kv <= q + 9),
            (True, None, 4),
        ),
        (noop_mask, (True, None, None)),
        (lambda b, h, q, kv: q > kv, None),
        (lambda b, h, q, kv: (q - kv).abs() > 9, None),
        (lambda b, h, q, kv: q + kv < 70, None),
        (lambda b, h, q, kv: q + h >= kv, None),
        (lambda b, h, q, kv: (q >= kv) | (kv < 4), None),
        (lambda b, h, q, kv: q.to(torch.int8) * 3 >= kv, None),
    ],
)
def test_a_band_is_recognised(mask_mod, band):
    q, k, v = qkv("cpu", rows=60, keys=100)
    assert bands.of(tracing.trace(mask_mod, "mask_mod", "iiii", torch.bool, q), 60, 100) == band
    right = formula(q.float(), k.float(), v.float(), None, lambda *at: mask_mod(*at) | (at[0] < 0))
    torch.testing.assert_close(tv.flex_attention(q, k, v, mask_mod=mask_mod), right.bfloat16())
