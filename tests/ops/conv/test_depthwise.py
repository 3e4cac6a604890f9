"""Depthwise convolutions against PyTorch's in float64."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from support import captured, kernels_launched, results_and_gradients
from training import trained

import torch_vidrial as tv
from torch_vidrial.ops.conv.kernels import depthwise

pytestmark = pytest.mark.kernels
BOTH_FORMATS = pytest.mark.parametrize("channels_last", [True, False])


def in_format(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def inputs(device, shape, taps=(7, 7), channels_last=True, multiplier=1, dtype=torch.bfloat16):
    outputs = shape[1] * multiplier
    x, weight, bias = (
        torch.randn(each, device=device).to(dtype) for each in (shape, (outputs, 1, *taps), outputs)
    )
    return {"input": in_format(x, channels_last), "weight": weight, "bias": bias}


def assert_alike(ours, theirs, tensors, roundings=0):
    actual, exact = trained(ours, tensors), results_and_gradients(theirs, tensors, wide=True)
    plain = results_and_gradients(theirs, tensors) if roundings else exact
    for name, wide in exact.items():
        tv.testing.assert_accurate(actual[name], exact=wide, plain=plain[name])
    return actual


def check(tensors, **options):
    name, groups = f"conv{tensors['weight'].dim() - 2}d", tensors["input"].shape[1]
    ours, theirs = (functools.partial(getattr(m, name), groups=groups, **options) for m in (tv, F))
    return assert_alike(ours, theirs, tensors)


@BOTH_FORMATS
@pytest.mark.emulates(2)
def test_any_image_runs_the_same_kernels(device, channels_last):
    kernels, built = (depthwise.forward, depthwise.input_gradient, depthwise.weight_gradient), []
    for shape in (2, 37, 11, 19), (3, 5, 2, 1 + channels_last), (1, 64, 8, 8), (9, 3, 29, 14):
        out = check(inputs(device, shape, channels_last=channels_last), padding=3)["out"]
        assert out.stride() == in_format(out.contiguous(), channels_last).stride()
        built.append([len(kernel._runners) for kernel in kernels])
    assert all(built[0]) and built[0] == built[-1]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("sizes", "taps", "options"),
    [
        ((13, 12), (3, 4), {"stride": (3, 2), "padding": (2, 1), "dilation": (2, 1)}),
        ((4, 14, 12), (2, 9, 10), {"stride": (2, 1, 2), "padding": (1, 3, 5)}),
        ((40,), (4,), {"padding": "same"}),
        ((150,), (67,), {"dilation": 2}),
        ((9, 10), (3, 3), {"stride": 2, "padding": 1}),
    ],
    ids=str,
)
@pytest.mark.emulates(2)
@pytest.mark.gpu_cases(1)
def test_strides_dilations_and_sliced_filters(device, sizes, taps, options):
    check(inputs(device, (2, 5, *sizes), taps, len(sizes) == 3, multiplier=2), **options)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.emulates(0)
@pytest.mark.gpu_cases(0)
def test_random_calls(device, seed):
    choose = random.Random(seed).choice
    dims = choose([1, 2, 2, 3])
    taps, stride, padding, dilation, extra = (
        [choose(values) for _ in range(dims)]
        for values in ([1, 2, 3, 5, 11], [1, 1, 2, 3], [0, 1, 4], [1, 1, 2], [1, 2, 5, 18])
    )
    sizes = [d * (n - 1) + more for n, d, more in zip(taps, dilation, extra, strict=True)]
    shape, dtype = (
        (choose([1, 3]), choose([2, 7, 33]), *sizes),
        choose([torch.bfloat16, torch.half]),
    )
    tensors = inputs(device, shape, taps, choose([False, True]), choose([1, 1, 3]), dtype)
    tensors["input"] = choose([lambda x: x, lambda x: F.pad(x, (1, 2))[..., 1:-2]])(
        tensors["input"]
    )
    if choose([False, True]):
        del tensors["bias"]
    check(tensors, stride=stride, padding=padding, dilation=dilation)


def test_an_epilogue(device):
    tensors = inputs(device, (2, 6, 9, 10))
    tensors["residual"] = torch.randn_like(tensors["input"])

    def ours(residual, **operands):
        matrix = residual.movedim(1, -1).flatten(0, -2)
        return tv.conv2d(
            **operands, padding=3, groups=6, epilogue=lambda x, i, j: F.silu(x) + matrix[i, j]
        )

    def theirs(residual, **operands):
        return F.silu(F.conv2d(**operands, padding=3, groups=6)) + residual

    assert_alike(ours, theirs, tensors, roundings=1)


def test_gradients_repeat_bit_for_bit_alone_or_together(device):
    tensors = inputs(device, (6, 40, 15, 15))
    ours = functools.partial(tv.conv2d, padding=3, groups=40)
    every = trained(ours, tensors)
    for name in tensors:
        alone = trained(lambda **leaf: ours(**tensors | leaf), {name: tensors[name]})
        assert torch.equal(alone[f"d_{name}"], every[f"d_{name}"])


def test_an_empty_batch(device):
    found = trained(functools.partial(tv.conv2d, groups=4), inputs(device, (0, 4, 8, 8)))
    assert found["out"].shape == (0, 4, 2, 2) and not found["d_weight"].any()


def test_a_replay_launches_only_our_kernel(device):
    tensors = inputs(device, (2, 8, 9, 9))
    run = functools.partial(tv.conv2d, **tensors, padding=3, groups=8)
    replay = captured(run)
    tensors["input"].normal_()
    assert torch.equal(replay(), run())
    assert [name[:22] for name in kernels_launched(run)] == ["vidrial_conv_depthwise"]


@pytest.mark.gpu
@BOTH_FORMATS
def test_past_two_billion_elements(channels_last):
    x, weight, _ = inputs("cuda", (1, 32, 256, 256), channels_last=channels_last).values()
    ours = functools.partial(tv.conv2d, padding=3, groups=32)
    many = (
        x.new_zeros(1025, 256, 256, 32).movedim(-1, 1)
        if channels_last
        else x.new_zeros(1025, 32, 256, 256)
    )
    many[-1], results = x[0], []
    for images in x, many:
        out = ours(images.requires_grad_(), weight.requires_grad_())
        results.append((out[-1], *torch.autograd.grad(out, (images, weight), out.detach())))
    (out, d_x, d_weight), (last, d_many, d_total) = results
    assert many.numel() > 2**31 and torch.equal(last, out) and torch.equal(d_many[-1], d_x[0])
    tv.testing.assert_accurate(d_total, exact=d_weight.double(), plain=d_weight)


@BOTH_FORMATS
@pytest.mark.parametrize("name", ["forward", "input_gradient", "weight_gradient"])
def test_every_config_is_right(device, name, channels_last, request):
    if not request.config.getoption("--every-config"):
        pytest.skip("needs --every-config")
    kernel = getattr(depthwise, name)
    case = {"batch": 2, "channels": 37, "size": 13, "taps": 3, "stride": 2}
    tensors = kernel.definition.example_inputs(device, case | {"channels_last": channels_last})
    assert tv.testing.check_configs(kernel, *tensors) > 1
