"""The plans of the kernels for convolutions in which each group has one input channel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.jit.program import VOID
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.built_in import LARGEST_COUNT, example_of, kernel
from torch_vidrial.ops.conv import layouts, params, reference
from torch_vidrial.ops.conv.kernels import depthwise_configs as configs
from torch_vidrial.ops.conv.kernels import depthwise_sums
from torch_vidrial.ops.conv.kernels.depthwise_configs import Spec, Tuning, as_volume
from torch_vidrial.ops.conv.params import AnyParams, FusedParams, GradientParams, Params
from torch_vidrial.tracing import printer

_BLOCKS_AN_SM = 6  # for the weight's gradient, where each block writes a part


def is_depthwise(p: AnyParams) -> bool:
    """A single input channel makes a dense convolution, which the tensor cores do better."""
    return bool(p.weight.shape[1] == 1 and (p.groups > 1 or p.weight.shape[0] == 1))


def _fits(p: AnyParams, *images: Tensor) -> bool:
    """The kernels have 32 bits for the stride of a column."""
    return all(n <= LARGEST_COUNT for n in (p.weight.numel(), *(x.stride(-1) for x in images)))


def forward_if_preferred(p: Params | FusedParams) -> Any:
    if not (is_depthwise(p) and _fits(p, p.input)):
        return None
    return forward(p) if p.input.shape[0] else layouts.new_output(p)


def gradients_if_preferred(p: GradientParams) -> list[Tensor] | None:
    if not (is_depthwise(p) and _fits(p, p.input, p.d_out)):
        return None
    if p.input.shape[0] == 0:
        return [x.zero_() for x in layouts.new_gradients(p)]
    found = {"input": input_gradient(p)} if p.of_input else {}
    if p.of_weight or p.of_bias:
        d_weight, found["bias"] = depthwise_sums.sums(weight_gradient(p), p.weight)
        # With one input channel a group, the two memory formats differ only in an unused stride.
        strides = layouts.new_gradient(p, "weight").stride()
        found["weight"] = d_weight.as_strided(d_weight.shape, strides)
    return [found[name] for name in p.wanted]


def _example(
    device: str,
    batch: int = 128,
    channels: int = 192,
    size: int = 28,
    taps: int = 7,
    stride: int = 1,
    channels_last: bool = True,
    dtype: torch.dtype = torch.bfloat16,
) -> Params:
    weight = torch.randn(channels, 1, taps, taps, device=device, dtype=dtype) / taps
    x = layouts.new_image(weight, (batch, channels, size, size), channels_last).normal_()
    bias, padding = torch.randn(channels, device=device, dtype=dtype), [taps // 2] * 2
    return Params(x, weight, bias, [stride] * 2, padding, padding, [1, 1], channels)


@functools.wraps(_example)
def _gradient_example(*args: Any, **case: Any) -> GradientParams:
    p = _example(*args, **case)
    d_out = layouts.new_output(p).normal_()
    return GradientParams(d_out, p.input, p.weight, *params.geometry(p), True, True, True)


def _define(
    name: str, header: str, struct: str, example: Callable[..., Any], **options: Any
) -> Any:
    return kernel(
        f"_conv_{name}", f"conv/{header}.cuh", f"conv::{struct}", tuning=Tuning,
        promising=configs.promising, example=example_of(example),
        **dict[str, Any](heuristic=configs.heuristic) | options,
    )  # fmt: skip


def _geometry(p: AnyParams) -> list[int]:
    return [x for axis in configs.axes_of(p) for x in axis[1:]]


def _sizes(image: Tensor) -> dict[str, int]:
    return {"channels": image.shape[1], "cols": image.shape[-1], "elements": image.numel()}


def _sliding(
    result: Any, p: AnyParams, spec: Spec, source: Tensor, bias: Tensor | None, *captured: Any
) -> Call[Any]:
    out, *sums = map(as_volume, result if isinstance(result, list) else [result])
    kept = sums[0] if sums else None
    groups = -(-out.shape[1] // spec.channels)

    def grid(tuning: Tuning, gpu: Target) -> int:
        steps = -(-configs.tiles_in(out.shape, p, spec, tuning) // spec.tiles)
        # A block takes a few steps, to pay for its weights, unless the GPU would then have room.
        few, many = (-(-steps * groups // (n * gpu.multiprocessors)) for n in (16, 4))
        each = torch.sym_max(few, torch.sym_min(many, 3))
        return groups * -(-steps // each)

    arguments = as_volume(source), as_volume(p.weight), bias, out, kept, *_geometry(p), *captured
    return Call(result, spec, arguments, grid, _sizes(out))


@_define("depthwise", "depthwise", "Depthwise", _example, reference=reference.forward)
def forward(p: Params | FusedParams) -> Call[Any]:
    function, captured = VOID, tuple[Any, ...]()
    if isinstance(p, FusedParams):
        function, captured = printer.struct(p.traced), printer.arguments(p.traced)
    spec = configs.spec_of(p, p.input, False, function)
    return _sliding(layouts.new_output(p), p, spec, p.input, p.bias, *captured)


def _input_reference(p: GradientParams) -> Tensor:
    return reference.gradients(p._replace(of_input=True, of_weight=False, of_bias=False))[0]


@_define(
    "depthwise_input_gradient",
    "depthwise",
    "Depthwise",
    _gradient_example,
    reference=_input_reference,
)
def input_gradient(p: GradientParams) -> Call[Tensor]:
    spec = configs.spec_of(p, p.d_out, True)
    return _sliding(layouts.new_gradient(p, "input"), p, spec, p.d_out, None)


def _weight_reference(p: GradientParams) -> Tensor:
    own = p._replace(of_input=False, of_weight=True, of_bias=True)
    return depthwise_sums.as_parts(*reference.gradients(own))


@_define(
    "depthwise_weight_gradient", "depthwise_weight_gradient", "DepthwiseWeightGradient",
    _gradient_example, reference=_weight_reference, check=depthwise_sums.parts_add_up,
    heuristic=functools.partial(configs.heuristic, of_weight=True),
)  # fmt: skip
def weight_gradient(p: GradientParams) -> Call[Tensor]:
    """The parts of the weight's gradient and of the bias's."""
    spec, d_out = configs.spec_of(p, p.input, False), as_volume(p.d_out)
    channels, taps = d_out.shape[1], math.prod(p.weight.shape[2:])
    blocks = -(-channels // spec.channels) * (taps // spec.taps)  # for each part
    fitting = torch.sym_max(_BLOCKS_AN_SM * live_sizes.multiprocessors(d_out) // blocks, 1)
    count = torch.sym_min(fitting, -(-params.output_pixels(p) // (16 * spec.tiles)))
    parts = d_out.new_empty((count, taps + 1, channels), dtype=torch.float32)
    arguments = as_volume(p.input), as_volume(p.weight), d_out, parts, *_geometry(p)
    return Call(parts, spec, arguments, lambda tuning, gpu: count * blocks, _sizes(d_out))
