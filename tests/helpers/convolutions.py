"""What the tests of the convolutions share."""

import functools

import torch
import torch.nn.functional as F
from devices import on_kernels
from support import results_and_gradients

import torch_vidrial as tv


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def operands(
    device, batch=2, channels=64, filters=64, sizes=(9, 11), taps=(3, 3), groups=1, *,
    layout=channels_last, dtype=torch.bfloat16,
):  # fmt: skip
    input = torch.randn(batch, channels, *sizes, device=device)
    weight = torch.randn(filters, channels // groups, *taps, device=device)
    weight /= weight[0].numel() ** 0.5
    bias = torch.randn(filters, device=device).to(dtype)
    return {"input": layout(input.to(dtype)), "weight": layout(weight.to(dtype)), "bias": bias}


def conv_of(module, input, weight, bias=None, **options):
    return getattr(module, f"conv{weight.dim() - 2}d")(input, weight, bias, **options)


ours = functools.partial(conv_of, tv)


def formula(input, weight, bias=None, **options):
    """On the CPU, so that no test waits for cuDNN to plan a new shape."""
    on_cpu = (x if x is None else x.cpu() for x in (input, weight, bias))
    return conv_of(F, *on_cpu, **options).to(input.device)


def check(tensors, **options):
    """The output and each gradient. For the kernels, only one rounding counts as plain error."""
    found = results_and_gradients(functools.partial(ours, **options), tensors)
    exact = results_and_gradients(functools.partial(formula, **options), tensors, wide=True)
    plain = {name: x.to(found[name].dtype) for name, x in exact.items()}
    if not on_kernels(tensors["input"].device.type):
        plain = results_and_gradients(functools.partial(formula, **options), tensors)
    for name, x in found.items():
        assert x.dtype == tensors["input"].dtype
        try:
            inputs = tensors.values()
            tv.testing.assert_accurate(x, exact=exact[name], plain=plain[name], inputs=inputs)
        except AssertionError as error:
            shapes = [tuple(x.shape) for x in tensors.values()]
            raise AssertionError(f"{name} of {shapes} with {options}: {error}") from None
    return found
