"""The convolutions by PyTorch's own ops, which no patch of its Python functions reaches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.ops.built_in import without_autocast
from torch_vidrial.ops.conv import layouts
from torch_vidrial.ops.conv.params import AnyParams, FusedParams, GradientParams, Params, geometry
from torch_vidrial.ops.matmul.params import sums_dtype
from torch_vidrial.tracing.interpreter import Values


def _evenly_padded(p: AnyParams) -> Tensor:
    """The input with what `end_padding` has over `padding`."""
    extra = [after - before for before, after in zip(p.padding, p.end_padding, strict=True)]
    return F.pad(p.input, [x for n in extra[::-1] for x in (0, n)]) if any(extra) else p.input


def _options(p: AnyParams) -> tuple[Any, ...]:
    return p.stride, p.padding, p.dilation, False, [0] * len(p.stride), p.groups


def convolution(p: Params) -> Tensor:
    with without_autocast(p.input.device):
        out: Tensor = torch.ops.aten.convolution(_evenly_padded(p), p.weight, p.bias, *_options(p))
    return out


def forward(p: Params | FusedParams) -> Any:
    if isinstance(p, Params):
        return convolution(p)
    wide = sums_dtype(p.input)
    bias = p.bias if p.bias is None else p.bias.to(wide)
    sums = convolution(Params(p.input.to(wide), p.weight.to(wide), bias, *geometry(p)))
    matrix = layouts.as_matrix(sums)
    row, col = (torch.arange(size, device=sums.device) for size in matrix.shape)
    values = Values(p.traced, (matrix, row[:, None], col)).result.expand_as(matrix)
    results = layouts.as_image(values, sums.shape), sums
    return [x.to(p.input.dtype) for x in results[: 1 + p.keeps_sums]]


def gradients(p: GradientParams) -> list[Tensor]:
    padded, mask = _evenly_padded(p), [p.of_input, p.of_weight, p.of_bias]
    with without_autocast(p.input.device):
        d_input, *others = torch.ops.aten.convolution_backward(
            p.d_out, padded, p.weight, [p.weight.shape[0]], *_options(p), mask
        )
    if p.of_input and padded is not p.input:
        extra = [n - m for n, m in zip(p.input.shape[2:], padded.shape[2:], strict=True)]
        d_input = F.pad(d_input, [x for n in extra[::-1] for x in (0, n)])
    return [x for x, wanted in zip((d_input, *others), mask, strict=True) if wanted]
