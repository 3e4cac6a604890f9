"""torch.ops.vidrial.conv, its form with an epilogue, and the op of their gradients."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops import built_in
from torch_vidrial.ops.conv import layouts, params, reference
from torch_vidrial.ops.conv.kernels import dense, depthwise, forward
from torch_vidrial.ops.conv.params import AnyParams, FusedParams, GradientParams, Params
from torch_vidrial.ops.matmul import epilogue_backward
from torch_vidrial.ops.matmul.op import DUAL_GRADIENT
from torch_vidrial.ops.matmul.params import EpilogueGradientParams
from torch_vidrial.runtime.gradient import Gradient, Tensors
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role

# The first that gives a result serves a call. The forward's get Params or FusedParams.
_FORWARD_KERNELS: list[Callable[[Any], Any]] = [depthwise.forward_if_preferred, dense.forward]
_GRADIENT_KERNELS: list[Callable[[Any], Any]] = [depthwise.gradients_if_preferred, dense.gradients]


def _unsupported(p: AnyParams) -> str | None:
    if reason := built_in.unsupported_dtype(p.input.dtype):
        return reason
    sizes = [sum(x) for x in zip(p.input.shape[2:], p.padding, p.end_padding, strict=True)]
    counts = p.input.shape[0] * math.prod(sizes), p.weight.shape[0], math.prod(p.weight.shape[1:])
    if any(n > built_in.LARGEST_COUNT for n in (*counts, *p.stride, *p.dilation)):
        return "a size, or the number of pixels in the padded batch, is over 2^29"
    return forward.convolution.device_gap(p.input.get_device()) if jit.on_gpu(p.input) else None


def _flops(p: AnyParams) -> int:
    return 2 * params.output_pixels(p) * math.prod(p.weight.shape)


def _batched(p: AnyParams, *names: str) -> dict[str, str]:
    """Only the batch of an image may be split."""
    return dict.fromkeys(names, "b".ljust(p.input.dim(), "-"))


def _gradients_of(
    p: AnyParams, d_out: Any, input: Tensor, weight: Tensor, wanted: Sequence[str]
) -> dict[str, Tensor]:
    flags: Any = [name in wanted for name in ("input", "weight", "bias")]
    own = GradientParams(d_out, input, weight, *params.geometry(p), *flags)
    return dict(zip(own.wanted, gradients.dispatch(own), strict=True)) if any(flags) else {}


def _backward(p: Params, results: Tensors, d_results: Tensors, wanted: Sequence[str]) -> Any:
    return _gradients_of(p, d_results[0], p.input, p.weight, wanted)


def _fused_backward(
    p: FusedParams, results: Tensors, d_results: Tensors, wanted: Sequence[str]
) -> Any:
    (d_out, d_kept), (sums,) = (*d_results, None)[:2], results or [None]
    d_sums, found = d_kept, dict.fromkeys(wanted)  # only a second derivative has d_kept
    of_sums = any(name in wanted for name in ("input", "weight", "bias"))
    if d_out is not None:
        sums = sums if sums is None else layouts.as_matrix(sums)
        given = EpilogueGradientParams(layouts.as_matrix(d_out), sums, None, None, *p.traced)
        through_out, of_captured = epilogue_backward.gradients(given, wanted, of_sums)
        d_sums, found = layouts.as_image(through_out, d_out.shape), found | of_captured
        d_sums = d_sums if d_kept is None else d_sums + d_kept
    return found | _gradients_of(p, d_sums, p.input, p.weight, wanted)


def _second_backward(
    p: GradientParams, results: Tensors, d_results: Tensors, wanted: Sequence[str]
) -> Any:
    """A convolution is linear in each operand, so these are convolutions and their gradients."""
    given = dict(zip(p.wanted, d_results, strict=True))
    found, terms = dict[str, Any].fromkeys(wanted), []
    for name, other in ("input", "weight"), ("weight", "input"):
        if given.get(name) is not None:
            input, weight = {"input": p.input, "weight": p.weight, name: given[name]}.values()
            found |= _gradients_of(p, p.d_out, input, weight, [other] * (other in wanted))
            if "d_out" in wanted:
                terms.append(conv.dispatch(Params(input, weight, None, *params.geometry(p))))
    if given.get("bias") is not None:
        terms.append(given["bias"].view(-1, *[1] * len(p.stride)).expand_as(p.d_out))
    return found | {"d_out": sum(terms[1:], terms[0]) if terms else None}


conv: Op[Params] = Op(
    "vidrial::conv",
    Params,
    check=params.check,
    fake=layouts.new_output,
    reference=reference.forward,
    kernels=_FORWARD_KERNELS,
    unsupported=_unsupported,
    gradient=Gradient(_backward, lambda p, results, wanted: (p._replace(bias=None), ())),
    dims=lambda p: _batched(p, "input", "out"),
    flops=_flops,
    repeatable=True,
)

fused_conv: Op[FusedParams] = Op(
    "vidrial::_fused_conv",
    FusedParams,
    returns=list[Tensor],
    results={"out": Role(grad=True), "sums": Role(grad=True)},
    check=params.check_fused,
    fake=layouts.new_output,
    reference=reference.forward,
    kernels=_FORWARD_KERNELS,
    unsupported=_unsupported,
    gradient=dataclasses.replace(DUAL_GRADIENT, backward=_fused_backward),
    flops=_flops,
    repeatable=True,
)

gradients: Op[GradientParams] = Op(
    "vidrial::_conv_gradients",
    GradientParams,
    returns=list[Tensor],
    results=dict.fromkeys(("first", "second", "third"), Role(grad=True)),
    fake=layouts.new_gradients,
    reference=reference.gradients,
    kernels=_GRADIENT_KERNELS,
    unsupported=_unsupported,
    gradient=Gradient(_second_backward, lambda p, results, wanted: (p, ())),
    dims=lambda p: _batched(p, "d_out", "input", *["first"] * p.of_input),
    flops=lambda p: (p.of_input + p.of_weight) * _flops(p),
    repeatable=True,
)
