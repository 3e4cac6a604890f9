"""`tv.conv1d`, `tv.conv2d` and `tv.conv3d`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import settings, tracing
from torch_vidrial.ops.conv import op, params, reference, standings
from torch_vidrial.ops.conv.params import FusedParams, Params
from torch_vidrial.ops.matmul.api import for_an_op
from torch_vidrial.runtime import reporting
from torch_vidrial.tracing import Traced

Sizes = int | Sequence[int]
Epilogue = Callable[..., Any] | None


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1,
    padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *, epilogue: Epilogue = None,
) -> Tensor:  # fmt: skip
    """As `F.conv1d`, with an `epilogue` as in `conv2d`."""
    return _conv(1, epilogue, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1,
    padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *, epilogue: Epilogue = None,
) -> Tensor:  # fmt: skip
    """As `F.conv2d`.

    `epilogue(x, row, col)` is a pointwise function of each float32 sum, with its bias. `row` counts
    the output's pixels through the whole batch, and `col` is the channel.
    """
    return _conv(2, epilogue, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1,
    padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, *, epilogue: Epilogue = None,
) -> Tensor:  # fmt: skip
    """As `F.conv3d`, with an `epilogue` as in `conv2d`."""
    return _conv(3, epilogue, input, weight, bias, stride, padding, dilation, groups)


def _conv(dims: int, epilogue: Epilogue, input: Tensor, *others: Any) -> Tensor:
    p = params_of(dims, input, *others)
    out = _run(op.conv.autocast(p), epilogue)
    return out if input.dim() == p.input.dim() else out.squeeze(0)


def params_of(
    dims: int, input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1,
    padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1,
) -> Params:  # fmt: skip
    """An input with no batch gets one."""
    for name, x in ("input", input), ("weight", weight):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if input.dim() not in (dims + 1, dims + 2) or weight.dim() != dims + 2:
        raise ValueError(
            f"conv{dims}d takes an input of {dims + 1} or {dims + 2} dimensions and a weight of "
            f"{dims + 2}, but they have shapes {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    strides, dilations = _each("stride", stride, dims), _each("dilation", dilation, dims)
    if not isinstance(padding, str):
        before = after = _each("padding", padding, dims)
    elif padding == "valid":
        before = after = [0] * dims
    elif padding != "same":
        raise ValueError(f'padding must be integers, "same" or "valid", not {padding!r}')
    elif any(step != 1 for step in strides):
        raise ValueError(f'padding="same" needs a stride of 1, not {tuple(strides)}')
    else:
        reach = [d * (taps - 1) for d, taps in zip(dilations, weight.shape[2:], strict=True)]
        before, after = [n // 2 for n in reach], [n - n // 2 for n in reach]
    batched = input if input.dim() == dims + 2 else input.unsqueeze(0)
    count = _integer("groups", groups)
    return Params(batched, weight, bias, strides, before, after, dilations, count)


def _integer(name: str, x: Any) -> Any:
    if type(x) is int or isinstance(x, torch.SymInt):
        return x
    if isinstance(x, bool) or not hasattr(x, "__index__"):
        raise TypeError(f"{name} takes integers, not {type(x).__name__}")
    return operator.index(x)


def _each(name: str, given: Any, dims: int) -> list[int]:
    """One value serves every dimension."""
    if not isinstance(given, (tuple, list)):
        return [_integer(name, given)] * dims
    if len(given) not in (1, dims):
        raise ValueError(f"{name} must have 1 or {dims} values, not {tuple(given)}")
    return [_integer(name, x) for x in given] * (dims // len(given))


def _run(p: Params, epilogue: Epilogue) -> Tensor:
    if epilogue is not None:
        traced = tracing.trace(epilogue, "epilogue", "fii", torch.float32, p.input)
        out: Tensor = _with_epilogue((traced,), *p)[0]
    elif p.input.is_cuda and (reason := standings.reason_to_leave(p)) and not settings.strict():
        params.check(p)
        reporting.note(op.conv.name, reason)
        out = reference.convolution(p)
    else:
        out = op.conv.dispatch(p)
    return out


@tracing.takes_traced
def _with_epilogue(functions: tuple[Traced | None], *inputs: Any) -> list[Tensor]:
    if functions[0] is None:
        return [op.conv.dispatch(Params(*inputs))]
    return [op.fused_conv.dispatch(FusedParams(*inputs, *for_an_op(functions[0])))[0]]
