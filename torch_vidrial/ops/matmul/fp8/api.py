"""What `tv.matmul`, `tv.dual_matmul` and `tv.grouped_matmul` do with FP8 operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.ops.matmul import arguments, params
from torch_vidrial.ops.matmul.fp8 import op
from torch_vidrial.ops.matmul.fp8.params import (
    DUAL_NAMES,
    NAMES,
    DualParams,
    GroupedParams,
    Params,
    check_shapes,
    check_types,
)
from torch_vidrial.ops.matmul.fp8.scales import Scaled
from torch_vidrial.tracing import Traced

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


def is_meant(a: Tensor, b: Tensor, a_scale: object, b_scale: object) -> bool:
    """Ask before autocast, which would widen FP8 and so lose its scale."""
    scaled = a_scale is not None or b_scale is not None
    return scaled or a.dtype in _FP8 or (isinstance(b, Tensor) and b.dtype in _FP8)


def _name_of(out_dtype: torch.dtype | None, a: Tensor) -> str:
    if out_dtype is None:
        return "torch.bfloat16"
    params.check_result_dtype("out_dtype", out_dtype, a)
    return str(out_dtype)


def _function(traced: Traced | None) -> Any:
    return ("", [], [], []) if traced is None else traced


def _folded(x: Scaled, batch: tuple[int, ...], *, into_rows: bool = False) -> Tensor:
    """The scale, once its operand's batch is one dimension, or has joined the rows."""
    if x.scale.numel() == 1:
        return x.scale.reshape(())
    scale = x.scale_by_lines()
    if into_rows:
        return scale.expand(*batch, x.lines.shape[-2], -1).flatten(0, -2)
    scale = scale.expand(*batch, -1, -1).flatten(0, -3)
    return scale.mT if x.is_b else scale


def matmul(
    p: params.Params,
    a_scale: Any,
    b_scale: Any,
    out_dtype: torch.dtype | None,
    epilogue: Callable[..., Any] | None,
) -> Tensor:
    check_types(NAMES, p[:2], (a_scale, b_scale))
    inputs = p.a, p.b, a_scale, b_scale, _name_of(out_dtype, p.a), *p[2:]
    if epilogue is None:
        return _matmul(None, *inputs)
    traced = tracing.trace(epilogue, "epilogue", "fii", torch.float32, p.a)
    out: Tensor = _with_epilogue((traced,), *inputs)[0]
    return out


@tracing.takes_traced
def _with_epilogue(functions: tuple[Traced | None], *inputs: Any) -> list[Tensor]:
    return [_matmul(functions[0], *inputs)]


def _matmul(traced: Traced | None, *inputs: Any) -> Any:
    p = Params(*inputs, *_function(traced))
    if p.a.dim() == p.b.dim() == 2:
        return op.matmul.dispatch(p)
    flat, shape = arguments.with_one_batch(params.Params(p.a, p.b, p.m, p.n, p.k))
    check_shapes(NAMES, p.operands)
    (a, b), into_rows = p.operands, flat.a.dim() == 2
    a_scale = _folded(a, shape[:-2], into_rows=into_rows)
    b_scale = p.b_scale if into_rows else _folded(b, shape[:-2])
    matrix_rows = 0 if traced is None else arguments.matrix_rows(traced, flat, shape)
    own: Any = p.out_dtype, *flat[2:], *_function(traced), matrix_rows
    return op.matmul.dispatch(Params(flat.a, flat.b, a_scale, b_scale, *own)).view(shape)


def dual_matmul(
    operands: tuple[Tensor, Tensor, Tensor],
    a_scale: Any,
    b_scale: Any,
    out_dtype: torch.dtype | None,
    activation: str | Callable[..., Any],
) -> Tensor:
    of_weights = b_scale if isinstance(b_scale, tuple | list) else (b_scale, b_scale)
    if len(of_weights) != 2:
        raise ValueError(
            f"b_scale must be one tensor, or one each for b_gate and b_up, not {len(of_weights)}"
        )
    check_types(DUAL_NAMES, operands, (a_scale, *of_weights))
    (a, b_gate, b_up), name = operands, activation if isinstance(activation, str) else None
    if a.dim() != 2:  # so that an error has the caller's shapes
        params.check_dual(a, b_gate, b_up, name)
        check_shapes(DUAL_NAMES[:1], (scaled := Scaled(a, a_scale, False),))
        a_scale = _folded(scaled, tuple(a.shape[:-2]), into_rows=True)
    inputs: Any = a.flatten(0, -2), b_gate, b_up, a_scale, *of_weights, _name_of(out_dtype, a)
    if isinstance(activation, str):
        out: Tensor = _dual(name, None, *inputs)
    else:
        traced = tracing.trace(activation, "activation", "f", torch.float32, a)
        out = _with_activation((traced,), *inputs)[0]
    return out if a.dim() == 2 else out.view(*a.shape[:-1], b_gate.shape[1])


@tracing.takes_traced
def _with_activation(functions: tuple[Traced | None], *inputs: Any) -> list[Tensor]:
    return [_dual("silu" if functions[0] is None else None, functions[0], *inputs)]


def _dual(name: str | None, traced: Traced | None, *inputs: Any) -> Any:
    fields: Any = *inputs, name, *_function(traced)
    return op.dual_matmul.dispatch(DualParams(*fields))


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Any,
    b_scale: Any,
    out_dtype: torch.dtype | None,
    offs: Tensor | None,
    bias: Tensor | None,
) -> Any:
    check_types(NAMES, (a, b), (a_scale, b_scale))
    name = _name_of(out_dtype, a)
    if offs is None:
        return _of_two_batches(a, b, a_scale, b_scale, name, bias)
    if isinstance(offs, Tensor) and offs.dim() == 1 and a.dim() == b.dim() == 2:
        count = offs.shape[0]  # torch._scaled_grouped_mm has the groups' scales end to end
        if a_scale.shape == (count * a.shape[0],):
            a_scale = a_scale.view(count, a.shape[0], 1)
        if b_scale.shape == (count * b.shape[1],):
            b_scale = b_scale.view(count, 1, b.shape[1])
    return op.grouped_matmul.dispatch(GroupedParams(a, b, a_scale, b_scale, name, offs, bias))


def _of_two_batches(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: str, bias: Tensor | None
) -> Any:
    if bias is None:
        return _matmul(None, a, b, a_scale, b_scale, out_dtype, None, None, None)
    p, shape = arguments.as_equal_groups(a, b, bias)
    check_shapes(NAMES[:1], (scaled := Scaled(a, a_scale, False),))
    own = _folded(scaled, shape[:1], into_rows=True), b_scale, out_dtype, p.offs, p.bias
    return op.grouped_matmul.dispatch(GroupedParams(p.a, b, *own)).view(shape)
