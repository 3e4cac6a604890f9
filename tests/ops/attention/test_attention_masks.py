"""Bool masks and bias, forward and backward."""

import functools
import math

import pytest
import torch
from devices import by_device
from support import (
    LAYOUTS,
    assert_attention,
    check_sdpa,
    check_sdpa_training,
    check_training,
    peak_bytes,
    plain_attention,
    qkv,
    results_and_gradients,
)

import torch_vidrial as tv
from torch_vidrial.ops.attention.kernels.mask_summary import summarize

gpu = pytest.mark.gpu
both_kinds = pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])


def as_mask(keep, dtype):
    return (
        keep if dtype == torch.bool else torch.zeros_like(keep, dtype=dtype).where(keep, -math.inf)
    )


def random_mask(shape, dtype, device):
    keep = torch.rand(shape, device=device) > 0.3
    return (
        keep if dtype == torch.bool else as_mask(keep, dtype) + torch.randn_like(keep, dtype=dtype)
    )


def patchwork(shape, device):
    """Patches of 100 x 100 that are empty, full or mixed, and so tiles of each kind."""
    *leading, rows, keys = shape
    density = torch.randint(-2, 4, (*leading, rows // 100 + 1, keys // 100 + 1), device=device) / 2
    density = density.repeat_interleave(100, -1).repeat_interleave(100, -2)[..., :rows, :keys]
    return torch.rand(shape, device=device) < density


@both_kinds
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 150, 203), (2, 1, 150, 203), (1, 4, 150, 203), (4, 150, 203), (150, 203),
     (2, 1, 1, 203), (1, 203), (2, 4, 150, 1), (1, 1)],
)  # fmt: skip
@pytest.mark.emulates(0)
def test_broadcasting(device, shape, dtype):
    inputs = qkv(device, keys=203, key_heads=2)
    check_sdpa_training(*inputs, random_mask(shape, dtype, device), enable_gqa=True)


@both_kinds
@pytest.mark.parametrize(("rows", "keys"), [(900, 900), (130, 4500), (4500, 130), (1, 512)])
def test_empty_full_and_mixed_tiles(device, rows, keys, dtype):
    mask = as_mask(patchwork((2, 2, rows, keys), device), dtype)
    check_training(*qkv(device, 2, 2, rows, keys=keys, key_heads=1), mask=mask, return_lse=True)


@pytest.mark.kernels
@both_kinds
@pytest.mark.emulates(0)
def test_groups_that_one_block_walks_with_a_mask_for_each_head(device, dtype):
    mask = as_mask(patchwork((1, 6, 400, 400), device), dtype)
    mask[:, 2] = as_mask(torch.tensor(False), dtype)
    check_training(*qkv(device, by_device(device, 20, 1), 6, 400, key_heads=2), mask=mask)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(128, torch.bool), (256, torch.float32)],
)
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(1)
def test_head_sizes(device, size, dtype):
    keep = patchwork((2, 1, 500, 500), device)
    mask = random_mask(keep.shape, dtype, device).where(keep, as_mask(keep, dtype))
    check_training(*qkv(device, rows=500, size=size), mask=mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.emulates(0)
def test_a_bias_of_another_dtype(device, dtype):
    found = check_training(*qkv(device), mask=random_mask((150, 150), dtype, device))
    assert found["d_mask"].dtype == dtype


@both_kinds
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "lazily negated"])
def test_layouts(device, layout, dtype):
    mask = LAYOUTS[layout](random_mask((2, 4, 150, 160), dtype, device))
    check_training(*qkv(device, keys=160), mask=mask)


@pytest.mark.emulates(0)
def test_a_mask_in_five_dimensions(device):
    q, k, v = (x.unflatten(0, (2, 3)) for x in qkv(device, batch=6, rows=40))
    check_sdpa_training(q, k, v, random_mask((3, 1, 40, 40), q.dtype, device))


@pytest.mark.emulates(0)
def test_a_mask_with_is_causal_applies_both(device):
    q, k, v = qkv(device, keys=200)
    mask = random_mask((150, 200), torch.bool, device)
    out = tv.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
    assert_attention(out, q, k, v, mask.tril())


@both_kinds
def test_rows_with_no_key(device, dtype):
    keep = torch.ones(300, 150, dtype=torch.bool, device=device)
    keep[5] = keep[128:] = False
    found = check_sdpa_training(*qkv(device, rows=300, keys=150), as_mask(keep, dtype))
    for name in ("out", "d_q"):
        assert not found[name][:, :, ~keep.any(1)].any()
    nothing = check_sdpa_training(*qkv(device, rows=300, keys=150), as_mask(keep & False, dtype))
    assert not any(x.any() for x in nothing.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.emulates(0)
def test_a_finite_minus_infinity_gives_the_mean_of_the_values(device, dtype):
    q, k, v = qkv(device, rows=200, keys=256)
    mask = torch.zeros(200, 256, device=device, dtype=dtype)
    mask[5] = mask[:, 130:] = torch.finfo(dtype).min
    v.requires_grad_()
    out, lse = tv.attention(q, k, v, mask=mask, return_lse=True)
    torch.testing.assert_close(out[:, :, 5], v.mean(2))
    assert lse.isfinite().all()
    upstream = torch.zeros_like(out).index_fill(2, torch.tensor(5, device=device), 1)
    assert torch.autograd.grad(out, v, upstream)[0].unique().tolist() == [1 / 256]
    check_training(q, k, v, mask=mask)


@pytest.mark.emulates(0)
def test_a_row_of_the_least_float16_only_shifts_its_scores(device):
    inputs = dict(zip("qkv", qkv(device, rows=200, keys=256, dtype=torch.float16), strict=True))
    mask = torch.zeros(200, 256, device=device, dtype=torch.float16)
    mask[5] = mask[150:] = torch.finfo(mask.dtype).min
    shifted = results_and_gradients(lambda **x: tv.attention(**x, mask=mask), inputs)
    # The accuracy bound is no judge here: in float16, the plain formula rounds the scores away.
    for name, exact in results_and_gradients(plain_attention, inputs, wide=True).items():
        assert (shifted[name] - exact).norm() < 0.002 * exact.norm(), name


@pytest.mark.kernels
@both_kinds
def test_an_empty_tile_is_never_loaded(device, dtype):
    """A NaN that was loaded and then masked would still reach the results, as 0 x NaN."""
    q, k, v = qkv(device, *by_device(device, (2, 4), (1, 1)), rows=768, keys=1536)
    keep = (torch.arange(1536, device=device) // 384 % 2 == 0).expand(768, -1)
    mask = as_mask(keep, dtype)
    clean = results_and_gradients(lambda q: tv.attention(q, k, v, mask=mask), {"q": q})
    k[:, :, ~keep[0]] = v[:, :, ~keep[0]] = math.nan
    spoiled = results_and_gradients(lambda q: tv.attention(q, k, v, mask=mask), {"q": q})
    torch.testing.assert_close(spoiled, clean, rtol=0, atol=0)


@pytest.mark.parametrize("by", ["causal", "window", "mask", "bias"])
@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.emulates(0)
def test_a_hidden_nan_gives_nan_or_changes_nothing(device, name, by):
    tensors = dict(zip("qkv", qkv(device, rows=300), strict=True))
    keep = torch.ones(300, 300, dtype=torch.bool, device=device).tril()
    options = {
        "causal": {"causal": True},
        "window": {"window": (40, 9)},
        "mask": {"mask": keep},
        "bias": {"mask": keep.bfloat16().log()},
    }[by]
    attend = functools.partial(tv.attention, **options)
    clean = results_and_gradients(attend, tensors)
    tensors[name][0, :, 200, 3] = math.nan
    for key, x in results_and_gradients(attend, tensors).items():
        assert ((x == clean[key]) | x.isnan()).all() and torch.equal(x[1], clean[key][1]), key


def test_a_nan_in_a_bias_is_not_skipped(device):
    mask = torch.zeros(150, 150, device=device, dtype=torch.bfloat16)
    mask[7, 100] = math.nan
    out = tv.attention(*qkv(device), mask=mask)
    assert out.isnan().any(-1).any(0).any(0).nonzero().tolist() == [[7]]


@pytest.mark.kernels
@pytest.mark.parametrize("keys", [512, 333])
@pytest.mark.parametrize(
    ("dtype", "by_keys"), [(torch.bool, False), (torch.bool, True), (torch.bfloat16, False)]
)
def test_the_summary(device, dtype, by_keys, keys):
    mask = as_mask(patchwork((2, 3, 450, keys), device), dtype)
    assert tv.testing.check_configs(summarize, mask, by_keys) == 1
    assert summarize(mask)[0].unique().tolist() == [1, 2, 3]


@gpu
def test_graph_replays_read_a_new_mask():
    inputs, graph = qkv("cuda", rows=400), torch.cuda.CUDAGraph()
    mask = patchwork((2, 1, 400, 400), "cuda")
    check_sdpa(*inputs, mask)
    with torch.cuda.graph(graph):
        out = tv.scaled_dot_product_attention(*inputs, mask)
    for _ in range(3):
        mask.copy_(patchwork(mask.shape, "cuda"))
        graph.replay()
        assert_attention(out, *inputs, mask)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1, 4, 300, 300), (1, 1, 1, 300)])
@pytest.mark.emulates(0)
def test_deterministic_mode_covers_a_broadcast_bias(device, shape):
    q, k, v = qkv(device, batch=by_device(device, 16, 2), rows=300)
    tensors = {"q": q, "k": k, "v": v, "mask": torch.randn(shape, device=device)}
    usual = check_training(**tensors)
    torch.use_deterministic_algorithms(True)
    try:
        runs = range(by_device(device, 20, 2))
        first, *repeats = (results_and_gradients(tv.attention, tensors) for _ in runs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first[name], again[name]) for again in repeats for name in first)
    torch.testing.assert_close(first, usual, rtol=1e-4, atol=1e-4)


@gpu
@both_kinds
def test_a_key_mask_takes_linear_memory(dtype):
    inputs = [x.requires_grad_() for x in qkv("cuda", 1, 1, rows=32771)]
    mask = as_mask(torch.arange(32771, device="cuda") < 900, dtype).expand(1, 1, 32771, -1)
    peak = peak_bytes(lambda: tv.attention(*inputs, mask=mask).sum().backward())
    assert peak < 6 * inputs[0].nbytes
