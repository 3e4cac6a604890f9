"""The launches of a dense or grouped convolution, and those of its gradients."""

import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor

from torch_vidrial.ops.conv import layouts
from torch_vidrial.ops.conv.kernels import gradients as kernels
from torch_vidrial.ops.conv.kernels.forward import convolution
from torch_vidrial.ops.conv.kernels.pack import pack, packed
from torch_vidrial.ops.conv.params import FusedParams, GradientParams, Params


def forward(p: Params | FusedParams) -> Any:
    result = layouts.new_output(p)
    if p.input.shape[0]:
        convolution(p._replace(input=packed(p.input, p.groups), weight=packed(p.weight)), result)
    return result


def gradients(p: GradientParams) -> list[Tensor]:
    if p.input.shape[0] == 0:
        return [x.zero_() for x in layouts.new_gradients(p)]
    p, found = p._replace(d_out=packed(p.d_out, p.groups)), {}
    if p.of_bias:
        found["bias"] = kernels.of_bias(p)
    if p.of_weight:
        found["weight"] = kernels.of_weight(p._replace(input=packed(p.input, p.groups)))
    if p.of_input:
        found["input"] = _of_input(p)
    return [found[name] for name in p.wanted]


class _Phase(NamedTuple):
    """Along one dimension, every `stride`-th element of the input, and the taps that meet them."""

    elements: slice
    taps: slice
    padding: int  # these three are of the convolution of d_out that gives their gradient
    end_padding: int
    dilation: int


def _phases(p: GradientParams, axis: int) -> list[_Phase]:
    size, outputs, taps = (x.shape[axis + 2] for x in (p.input, p.d_out, p.weight))
    stride, common = p.stride[axis], math.gcd(p.stride[axis], p.dilation[axis])
    period, dilation, phases = stride // common, p.dilation[axis] // common, []
    for tap in range(min(taps, period)):
        shift, first = divmod(tap * p.dilation[axis] - p.padding[axis], stride)
        count, reach = -((first - size) // stride), (taps - 1 - tap) // period * dilation
        if count > 0:
            parts = slice(first, None, stride), slice(tap, None, period)
            phases.append(_Phase(*parts, reach + shift, count - outputs - shift, dilation))
    return phases


def _of_input(p: GradientParams) -> Tensor:
    """One convolution of stride 1 for each phase, so that no product is with a zero between two."""
    d_input, dims = layouts.new_gradient(p, "input"), len(p.stride)
    each = [_phases(p, axis) for axis in range(dims)]
    if any(len(x) < n for x, n in zip(each, p.stride, strict=True)):
        d_input.zero_()
    strided = max(p.stride) > 1  # only then is it sliced, which ties a replay to its sizes
    for phases in itertools.product(*each):
        elements, taps, before, after, dilation = map(list, zip(*phases, strict=True))
        weight = pack(p.weight[(..., *taps)] if strided else p.weight, p.groups, True)
        own = Params(p.d_out, weight, None, [1] * dims, before, after, dilation, p.groups)
        convolution(own, d_input[(..., *elements)] if strided else d_input)
    return d_input
