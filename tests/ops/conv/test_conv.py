"""The values and gradients of dense and grouped convolutions, judged in float64."""

import math
import random

import pytest
import torch
from convolutions import channels_last, check, formula, operands, ours
from devices import by_device, on_kernels
from support import kernels_launched, peak_bytes, results_and_gradients

import torch_vidrial as tv
from torch_vidrial import jit

pytestmark = [pytest.mark.emulates(0), pytest.mark.filterwarnings("ignore:Using padding='same'")]


def random_call(device, seed, channels, filters, groups=(1,), **layout):
    choose = random.Random(seed).choice
    dims, count = choose([1, 2, 2, 3]), choose(groups)
    taps = [choose([1, 2, 3, 3, 3, 5][: 7 - dims]) for _ in range(dims)]
    options = {
        "stride": [choose([1, 1, 1, 2, 3]) for _ in taps],
        "padding": [choose([0, 1, 1, 2, 4][: 6 - dims]) for _ in taps],
        "dilation": [choose([1, 1, 1, 2, 3][: 6 - dims]) for _ in taps],
    }
    sizes = [
        max(dilation * (n - 1) + 1 - 2 * padding, 1) + choose(range([150, 12, 4][dims - 1]))
        for n, padding, dilation in zip(taps, options["padding"], options["dilation"], strict=True)
    ]
    if max(options["stride"]) == 1 and choose([False, True]):
        options["padding"] = "same"
    shape = choose([1, 2, 3]), count * choose(channels), count * choose(filters), sizes, taps
    return operands(device, *shape, count, **layout), options | {"groups": count}


@pytest.mark.emulates(1)
def test_random_shapes(device):
    """With channels that need few kernels."""
    for seed in range(by_device(device, 40, 6)):
        tensors, options = random_call(device, seed, (40, 56, 64), (48, 64))
        check(tensors, **options)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.gpu_cases(0)
def test_random_shapes_with_any_channels(device, seed):
    channels = 1, 3, 8, 20, 32, 96, 130
    layout = (channels_last, torch.Tensor.contiguous)[seed % 2]
    dtype = torch.float16 if seed == 7 else torch.bfloat16
    for case in range(10 * seed, 10 * seed + 10):
        wide = (*channels, 256, 320)
        call = random_call(device, case, channels, wide, (1, 1, 2, 3), layout=layout, dtype=dtype)
        check(call[0], **call[1])


def test_float16(device):
    check(operands(device, dtype=torch.float16), padding=1)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 5, (17, 15), (7, 7)), {"stride": 2, "padding": 3}),
        ((2, 15, 6, (8, 8), (3, 3), 3), {"groups": 3, "padding": "same"}),
        ((1, 3, 4, (32, 48), (16, 16)), {"stride": (16, 16)}),
    ],
    ids=["stem", "groups", "patches"],
)
def test_few_channels_first(device, shape, options):
    check(operands(device, *shape, layout=torch.Tensor.contiguous), **options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((700,), {"dilation": 300, "padding": 300}),
        ((3, 5), {"dilation": (127, 1), "padding": (127, 1)}),
        ((3, 5), {"dilation": (129, 1), "padding": (129, 1)}),
        ((3, 3, 4), {"dilation": (1, 15, 1), "padding": (0, 16, 1)}),
        ((3, 3, 4), {"dilation": (16, 1, 1), "padding": (17, 1, 1)}),
        ((20, 20), {"stride": (8, 1)}),
        ((20, 20), {"stride": (1, 9)}),
        ((1, 1), {"padding": 1}),
    ],
    ids=str,
)
def test_both_sides_of_what_a_tensor_map_holds(device, sizes, options):
    check(operands(device, sizes=sizes, taps=[3] * len(sizes)), **options)


@pytest.mark.emulates(1)
def test_long_sums_are_split_and_give_equal_bits(device):
    """Those of the forward, and then those of the weight's and the bias's gradients."""
    long_windows = by_device(device, (1, 384, 64, (5, 6)), (1, 64, 64, (8, 9), (7, 7)))
    for shape in long_windows, (2, 64, 64, (by_device(device, 9000, 1100),), (1,)):
        tensors = operands(device, *shape)
        first, second = check(tensors), results_and_gradients(ours, tensors)
        assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.parametrize("channels", [40, 64])
def test_a_nan_stays_in_its_group_and_its_windows(device, channels):
    tensors = operands(device, 2, 2 * channels, 128, groups=2)
    tensors["input"][0, channels, 4, -1] = math.nan
    found, expected = (f(**tensors, padding=1, groups=2) for f in (ours, formula))
    assert found.isnan().sum() == 6 * 64 and torch.equal(found.isnan(), expected.isnan())


LAYOUTS = {
    "channels first": torch.Tensor.contiguous,
    "sliced": lambda x: channels_last(torch.cat([x, x], 1))[:, : x.shape[1]],
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x),
    "transposed": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(device, name):
    tensors = operands(device)
    expected = ours(**tensors | {"input": LAYOUTS[name](tensors["input"]).contiguous()})
    bias = torch.stack([tensors["bias"]] * 2, 1)[:, 1]
    found = ours(LAYOUTS[name](tensors["input"]), tensors["weight"], bias)
    assert torch.equal(found, expected)


def test_an_empty_batch_and_none(device):
    tensors = operands(device, batch=0)
    found = results_and_gradients(ours, tensors)
    assert found["out"].shape == (0, 64, 7, 9) and not found["d_weight"].any()
    tensors = operands(device)
    check({"input": tensors["input"][0], "weight": tensors["weight"]}, padding="valid")


@pytest.mark.kernels
@pytest.mark.emulates(1)
def test_a_new_image_size_compiles_nothing_and_replays(device, monkeypatch):
    check(operands(device), padding=1)
    monkeypatch.setattr(jit.Template, "program", None)
    for shape in (
        (1, (1, 1)),
        (3, (10, 12)),
        (3, (11, 12)),
        (1, by_device(device, (400, 300), (2, 70))),
    ):
        check(operands(device, shape[0], sizes=shape[1]), padding=1)


@pytest.mark.kernels
def test_channels_last_needs_one_launch(device):
    tensors = operands(device)
    assert kernels_launched(lambda: ours(**tensors, padding=1)) == ["vidrial_conv"]


@pytest.mark.gpu
def test_past_two_billion_elements_with_no_buffer():
    """Only the last rows are not zero, so a small convolution gives all that is expected."""
    small = operands("cuda", 1, sizes=(4, 4100))
    small["input"][:, :, :2] = 0
    input = small["input"].new_zeros(1, 8200, 4100, 64).movedim(-1, 1)
    input[:, :, -4:] = small["input"]
    assert input.numel() > 2**31
    given = {"weight": small["weight"], "bias": small["bias"], "padding": 1}
    assert peak_bytes(lambda: ours(input, **given)) < 1.01 * input.nbytes

    def trained(input):
        leaves = [x.detach().requires_grad_() for x in (input, small["weight"], small["bias"])]
        out = ours(*leaves, padding=1)
        d_input, *others = torch.autograd.grad(out, leaves, input)
        return out[:, :, -4:].clone(), d_input[:, :, -4:].clone(), *others

    for found, expected in zip(trained(input), trained(small["input"]), strict=True):
        tv.testing.assert_accurate(found, exact=expected.double(), plain=expected)
    input = input.permute(0, 2, 3, 1).view(1, 64, 8200, 4100)  # channels first
    last = ours(input[:, :, -4:], **given)[:, :, 1:]
    assert torch.equal(ours(input, **given)[:, :, -3:], last)


WRONG = {
    "takes an input of 3 or 4 dimensions": {"input": torch.ones(4, 4)},
    "weight must be a tensor": {"weight": None},
    "one floating-point dtype": {"weight": torch.ones(6, 4, 3, 3).half()},
    "weight is on meta": {"weight": torch.ones(6, 4, 3, 3, device="meta")},
    "needs 8 input channels, but input has 4": {"groups": 2},
    "does not divide the 6 output channels": {"groups": 4},
    "groups must be at least 1": {"groups": 0},
    "one element for each of the 6": {"bias": torch.ones(5)},
    "stride must be an integer of at least 1": {"stride": (1, 0)},
    "stride must have 1 or 2 values": {"stride": (1, 1, 1)},
    "padding takes integers, not float": {"padding": 1.0},
    "padding must be an integer of at least 0": {"padding": -1},
    '"same" or "valid"': {"padding": "full"},
    "needs a stride of 1": {"padding": "same", "stride": 2},
    r"spans \(7, 7\), which is more than the padded input": {"dilation": 3},
    "only the batch may be empty": {"input": torch.ones(1, 4, 0, 5), "padding": 2},
    "with row, which needs a size of 9": {"epilogue": lambda x, i, j: x + torch.ones(8)[i]},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments_are_named(message):
    given = {"input": torch.ones(1, 4, 5, 5), "weight": torch.ones(6, 4, 3, 3)} | WRONG[message]
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        tv.conv2d(**given)


@pytest.mark.emulates(1)
def test_float32_falls_back_and_says_so(device, lenient):
    tensors = operands(device, dtype=torch.float32)
    if on_kernels(device):
        with pytest.warns(tv.FallbackWarning, match="take bfloat16 and float16"):
            ours(**tensors, epilogue=lambda x, row, col: x)
    torch.testing.assert_close(ours(**tensors), formula(**tensors), atol=0.01, rtol=0.01)
