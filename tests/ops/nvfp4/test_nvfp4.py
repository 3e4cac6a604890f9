"""The conversions of `tv.nvfp4`, and its plain product."""

import math

import pytest
import torch
from devices import large
from nvfp4_formula import E2M1, decoded, weight_of
from products import ODD_LAYOUTS
from support import kernels_launched

import torch_vidrial as tv

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
floats = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


def every_code_and_scale(device):
    """Row i has scale i, and all 256 bytes."""
    codes = torch.arange(256, device=device).byte().repeat(256, 1)
    scales = codes.T[:, :32].contiguous().view(torch.float8_e4m3fn)
    return codes, scales, torch.tensor(0.5, device=device)


def check(a, *weight):
    out, exact = tv.nvfp4.matmul(a, *weight), decoded(*weight).T
    assert out.dtype == a.dtype
    tv.testing.assert_accurate(out, exact=a.double() @ exact, plain=a @ exact.to(a.dtype))


@floats
def test_every_code_and_scale_is_dequantised_exactly(device, dtype):
    weight = every_code_and_scale(device)
    found = tv.nvfp4.dequantize(*weight, dtype=dtype).double()
    torch.testing.assert_close(found, decoded(*weight), rtol=0, atol=0, equal_nan=True)


@halves
def test_every_code_and_scale_is_multiplied_exactly(device, dtype):
    weight = every_code_and_scale(device)
    found = tv.nvfp4.matmul(torch.eye(512, device=device, dtype=dtype), *weight).double()
    torch.testing.assert_close(found.T, decoded(*weight), rtol=0, atol=0, equal_nan=True)


def test_the_bytes_are_those_of_nvidias_model_optimizer(device):
    """As nvidia-modelopt 0.49.0 gives them, for ties, zeros and values under the least scale."""
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    blocks = [448 * x for x in ties + [-x for x in ties]], [0] * 16, [0.001] * 16, range(-8, 8)
    weight = torch.tensor([x for block in blocks for x in block], device=device).view(2, 32)
    codes, scales, global_scale = tv.nvfp4.quantize(weight)
    assert bytes(codes.flatten().tolist()).hex() == (
        "20426476a8caecfe00000000000000001111111111111111ffeecd9b10436576"
    )
    assert (
        scales.float().tolist() == [[448.0, 1.0], [0.001953125, 1.375]] and global_scale.item() == 1
    )


@floats
def test_quantising_takes_the_nearest_code(device, dtype):
    weight = (torch.randn(70, 2080, device=device) * torch.randn(70, 1, device=device).exp()).to(
        dtype
    )
    codes, scales, global_scale = found = tv.nvfp4.quantize(weight)
    assert (codes.dtype, scales.dtype) == (torch.uint8, torch.float8_e4m3fn)
    assert global_scale.shape == () and scales.float().max() == 448
    unit = (scales.double() * global_scale).repeat_interleave(16, 1)
    offered = unit[..., None] * torch.tensor(E2M1, device=device)
    least = (offered - weight[..., None]).abs().amin(-1)
    assert ((decoded(*found) - weight).abs() <= least + 1e-6 * unit).all()
    for ours, on_cpu in zip(found, tv.nvfp4.quantize(weight.cpu()), strict=True):
        assert torch.equal(ours.cpu().float(), on_cpu.float())


def test_weights_can_share_a_global_scale(device):
    weight = torch.randn(64, 64, device=device)
    whole = tv.nvfp4.quantize(weight)
    half = tv.nvfp4.quantize(weight[32:], global_scale=whole.global_scale)
    assert torch.equal(decoded(*half), decoded(*whole)[32:])


@pytest.mark.parametrize("batch", [(3,), (2, 1), (0,)])
def test_each_matrix_of_a_batch_has_a_global_scale(device, batch):
    weights = torch.randn(*batch, 35, 272, device=device)
    found = tv.nvfp4.quantize(weights)
    assert found.global_scale.shape == batch
    for i, weight in enumerate(weights.flatten(0, -3)):
        for whole, alone in zip(found, tv.nvfp4.quantize(weight), strict=True):
            assert torch.equal(whole.flatten(0, len(batch) - 1)[i].float(), alone.float())
    values = tv.nvfp4.dequantize(*found, dtype=torch.float32)
    torch.testing.assert_close(values, decoded(*found).float() if len(weights) else weights)


def test_zeros_stay_zeros_and_a_nan_shows(device):
    weight = torch.zeros(4, 32, device=device)
    assert not tv.nvfp4.dequantize(*tv.nvfp4.quantize(weight)).any()
    weight[1, 20] = math.nan
    for global_scale in None, weight.new_ones(()):
        found = tv.nvfp4.dequantize(*tv.nvfp4.quantize(weight, global_scale=global_scale))
        assert found[1, 16:].isnan().all()


@pytest.mark.parametrize("m", [1, 8, 9, 30, 64, 100, 300])
def test_any_number_of_rows(device, m):
    check(torch.randn(m, 2096, device=device).bfloat16(), *weight_of(device, 333, 2096))


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 16),
        (2, 64, 8192),
        (3, 2000, 528),
        *map(large, [(2, 64, 65_536), (1, 4096, 4096), (3, 40_000, 528), (1500, 4000, 256)]),
    ],
)
def test_tiles_are_shared_by_many_blocks_or_by_none(device, shape):
    m, n, k = shape
    check(torch.randn(m, k, device=device).bfloat16(), *weight_of(device, n, k))


@pytest.mark.gpu
def test_a_product_is_one_kernel_and_repeats_to_the_bit():
    a, weight = torch.randn(1, 4096, device="cuda").bfloat16(), weight_of("cuda", 6144, 4096)
    first = tv.nvfp4.matmul(a, *weight)
    assert not torch.stack([(tv.nvfp4.matmul(a, *weight) != first).any() for _ in range(300)]).any()
    assert kernels_launched(lambda: tv.nvfp4.matmul(a, *weight)) == ["vidrial_nvfp4_matmul"]


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize(("inputs", "weights"), [(1e-3, 1e5), (1e3, 1e-7)])
def test_weights_need_not_fit_float16_if_the_result_does(device, rows, inputs, weights):
    a = (inputs * torch.randn(rows, 256, device=device)).half()
    weight = tv.nvfp4.quantize(weights * torch.randn(72, 256, device=device))
    exact = a.double() @ decoded(*weight).T
    tv.testing.assert_accurate(tv.nvfp4.matmul(a, *weight), exact=exact, plain=exact.half())


@pytest.mark.parametrize("shape", [(256,), (2, 3, 256), (0, 256)])
def test_leading_dimensions(device, shape):
    check(torch.randn(shape, device=device).half(), *weight_of(device, 72, 256))


@pytest.mark.parametrize(("n", "k"), [(0, 32), (8, 0)])
def test_empty_weights(device, n, k):
    check(torch.randn(3, k, device=device).bfloat16(), *weight_of(device, n, k))


@pytest.mark.parametrize("layout", [*ODD_LAYOUTS[:-1], lambda x: x.T.contiguous().T])
def test_layouts(device, layout):
    codes, scales, global_scale = weight_of(device, 72, 256)
    weight = layout(codes), layout(scales.view(torch.uint8)).view(scales.dtype), global_scale[None]
    check(layout(torch.randn(5, 256, device=device).bfloat16()), *weight)
    expanded = tv.nvfp4.dequantize(*weight, dtype=torch.float32)
    torch.testing.assert_close(expanded, decoded(*weight).float())
    assert torch.equal(
        tv.nvfp4.quantize(layout(expanded)).codes, tv.nvfp4.quantize(layout(expanded).clone()).codes
    )


def test_pytorchs_packed_dtype_and_autocast(device):
    a, (codes, *scales) = torch.randn(5, 256, device=device), weight_of(device, 72, 256)
    with torch.autocast(device, torch.bfloat16):
        out = tv.nvfp4.matmul(a, codes.view(torch.float4_e2m1fn_x2), *scales)
    assert torch.equal(out, tv.nvfp4.matmul(a.bfloat16(), codes, *scales))


def test_a_backward_raises(device):
    a = torch.randn(5, 256, device=device).bfloat16().requires_grad_()
    out = tv.nvfp4.matmul(a, *weight_of(device, 72, 256))
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


WRONG = {
    "codes must be uint8": lambda x: {"codes": x["codes"].int()},
    "scales must be float8_e4m3fn": lambda x: {"scales": x["scales"].bfloat16()},
    r"must be \(N, K / 2\) and \(N, K / 16\)": lambda x: {"scales": x["scales"].flatten()},
    "global_scale must be a tensor, not float": lambda x: {"global_scale": 1.0},
    "global_scale must be float32": lambda x: {"global_scale": x["global_scale"].half()},
    "global_scale must be one number": lambda x: {"global_scale": torch.ones(2)},
    "scales is on meta": lambda x: {"scales": x["scales"].to("meta")},
    r"a must be \(..., 32\)": lambda x: {"a": x["a"][:, :16]},
    "a must have a floating-point dtype": lambda x: {"a": x["a"].int()},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(message):
    given = {"a": torch.randn(3, 32), **weight_of("cpu", 8, 32)._asdict()}
    with pytest.raises((TypeError, ValueError), match=message):
        tv.nvfp4.matmul(**given | WRONG[message](given))


def test_a_wrong_weight_is_named():
    with pytest.raises(ValueError, match="K a multiple of 16"):
        tv.nvfp4.quantize(torch.randn(4, 24))
    with pytest.raises(TypeError, match="weight must have a float dtype"):
        tv.nvfp4.quantize(torch.ones(4, 32).byte())
