"""Which convolutions stay with cuDNN: all but the kinds at which we have measured a win.

docs/integrations.md has the measurements behind each limit.
"""

import math

import torch
from torch import Tensor

from torch_vidrial import _torch_compat, jit, settings
from torch_vidrial.ops import built_in
from torch_vidrial.ops.conv import layouts, params
from torch_vidrial.ops.conv.kernels import depthwise
from torch_vidrial.ops.conv.params import Params

_MEASURED_ON = 90
# Below these, the host's time counts for as much as the GPU's.
_FEWEST_DEPTHWISE_OUTPUTS, _FEWEST_FLOPS = 1 << 22, 1 << 33
_FEWEST_PIXELS = 4096
_UNPROVEN, _TOO_SMALL = "we are not known to beat cuDNN at ", "so small a call"


@_torch_compat.constant_under_compile
def is_strict() -> bool:
    return settings.strict()


@_torch_compat.constant_under_compile
def _unmeasured_gpu(device: int) -> str | None:
    if device >= 0 and device >= torch.cuda.device_count():
        return None  # an export may have fake tensors on a GPU that this machine lacks
    gpu = jit.target_of(device)
    known = gpu.capability == _MEASURED_ON
    return None if known else f"our convolutions are not known to win on {gpu.model}"


def unsupported(input: Tensor) -> str | None:
    """Why the op would fall back, once autocast has had its turn."""
    dtype, device_type = input.dtype, "cuda" if input.is_cuda else "cpu"
    if dtype != torch.float64 and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    return built_in.unsupported_dtype(dtype)


def too_small(input: Tensor, weight: Tensor) -> str | None:
    """The quick answer, for the calls whose host time matters. The input need have no batch."""
    pixels = math.prod(input.shape[: 1 - weight.dim()]) * math.prod(input.shape[2 - weight.dim() :])
    few_outputs = pixels * weight.shape[0] < _FEWEST_DEPTHWISE_OUTPUTS
    is_small = few_outputs and 2 * pixels * weight.numel() < _FEWEST_FLOPS
    return _UNPROVEN + _TOO_SMALL if is_small else None


def _trains(p: Params) -> bool:
    return torch.is_grad_enabled() and (p.input.requires_grad or p.weight.requires_grad)


def _unproven_depthwise(p: Params) -> str | None:
    channels, taps = p.weight.shape[0], math.prod(p.weight.shape[2:])
    if params.output_pixels(p) * channels < _FEWEST_DEPTHWISE_OUTPUTS:
        return _TOO_SMALL
    if channels != p.groups or channels < 32:
        return "a channel multiplier, or fewer than 32 channels"
    if taps > 169 or p.weight.shape[-1] > 31 or params.output_shape(p)[-1] < 7:
        return "so large a depthwise filter, or so narrow an image"
    if _trains(p) and max(p.stride) > 1:
        return "depthwise training with a stride"
    if (channels_last := layouts.is_channels_last(p)) == (p.input.stride(-1) == 1):
        return "a depthwise convolution that changes the memory format"
    if channels_last and p.bias is None and taps < 49:
        return "a small depthwise filter in channels-last, with no bias to fuse"
    return None


def _unproven_dense(p: Params) -> str | None:
    pixels, inputs, outputs = (
        params.output_pixels(p),
        p.weight.shape[1],
        p.weight.shape[0] // p.groups,
    )
    if pixels < _FEWEST_PIXELS or 2 * pixels * p.weight.numel() < _FEWEST_FLOPS:
        return _TOO_SMALL
    if p.bias is None:
        return "a dense convolution with no bias to fuse"
    if p.groups > 1 and min(inputs, outputs) < 128:
        return "groups of fewer than 128 channels"
    if inputs % 32 and inputs != 3:
        return "input channels that are neither 3 nor a multiple of 32"
    if _trains(p) and outputs % 32:
        return "training with output channels that are no multiple of 32"
    if _trains(p) and p.input.dim() == 5 and inputs > 384:
        return "training in 3-D with over 384 channels"
    return None


def _unproven(p: Params) -> str | None:
    axes = zip(p.stride, p.dilation, p.end_padding, p.weight.shape[2:], strict=True)
    if any(
        stride > 2 or dilation > 1 or padding >= taps for stride, dilation, padding, taps in axes
    ):
        return "a stride over 2, a dilation, or padding as wide as the filter"
    return _unproven_depthwise(p) if depthwise.is_depthwise(p) else _unproven_dense(p)


def unmeasured(p: Params) -> str | None:
    """The slow answer, for a call that is neither unsupported nor too small."""
    if min(p.groups, *p.stride) < 1:
        return None  # the op says what is wrong
    if reason := _unmeasured_gpu(p.input.device.index if p.input.is_cuda else -1):
        return reason
    kind = _unproven(p)
    return kind and _UNPROVEN + kind


def reason_to_leave(p: Params) -> str | None:
    """Of a call on a GPU, with no epilogue, outside strict mode. It has not been checked yet."""
    return None if unsupported(p.input) else too_small(p.input, p.weight) or unmeasured(p)
