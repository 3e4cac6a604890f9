"""`tv.matmul`, `tv.dual_matmul` and `tv.grouped_matmul`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.ops.matmul import arguments, fused_op, op, params
from torch_vidrial.ops.matmul.fp8 import api as fp8
from torch_vidrial.tracing import Traced
from torch_vidrial.tracing.recorder import may_require_grad


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    m: Tensor | None = None,
    n: Tensor | None = None,
    k: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`a[..., :m, :k] @ b[..., :k, :n]`, padded with zeros to the shape of `a @ b`.

    The sizes are integer tensors on the device, each with no dimensions or with those of the batch.
    They are never read on the host, so one CUDA graph serves them all.

    `epilogue(x, row, col)` is a pointwise function of each float32 sum and its place in its matrix.
    It may index tensors, as in `lambda x, row, col: F.gelu(x + bias[col])`.

    Operands of `float8_e4m3fn` need float32 scales: one element each, or (M, 1) and (1, N), or for
    blocks (M, K / 128) and (K / 128, N / 128), rounded up. They give bfloat16, or `out_dtype`.
    """
    if fp8.is_meant(a, b, a_scale, b_scale):
        return fp8.matmul(params.Params(a, b, m, n, k), a_scale, b_scale, out_dtype, epilogue)
    p = op.matmul.autocast(params.Params(a, b, m, n, k))
    if out_dtype is not None:
        _check_out_dtype(out_dtype, p.a)
    if epilogue is not None:
        traced = tracing.trace(epilogue, "epilogue", "fii", torch.float32, p.a)
        out: Tensor = _with_epilogue((traced,), *p)[0]
    elif isinstance(b, Tensor) and a.dim() == b.dim() == 2:
        out = op.matmul.dispatch(p)
    else:
        p, shape = arguments.with_one_batch(p)
        out = op.matmul.dispatch(p).view(shape)
    return out


@tracing.takes_traced
def _with_epilogue(functions: tuple[Traced | None], *inputs: Any) -> list[Tensor]:
    (traced,), p = functions, params.Params(*inputs)
    if traced is None:
        return [matmul(p.a, p.b, m=p.m, n=p.n, k=p.k)]
    if isinstance(p.b, Tensor) and p.a.dim() == p.b.dim() == 2:
        return [fused_op.matmul.dispatch(params.FusedParams(*p, *for_an_op(traced)))[0]]
    p, shape = arguments.with_one_batch(p)
    own: Any = *for_an_op(traced), arguments.matrix_rows(traced, p, shape)
    return [fused_op.matmul.dispatch(params.FusedParams(*p, *own))[0].view(shape)]


def for_an_op(traced: Traced) -> Any:
    """A tensor may require a gradient and have none, as one that is only compared."""
    differentiable = traced.graph.differentiable_tensors
    tensors = [
        x.detach() if place not in differentiable and may_require_grad(x) else x
        for place, x in enumerate(traced.tensors)
    ]
    return traced._replace(tensors=tensors)


def dual_matmul(
    a: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    *,
    activation: str | Callable[..., Any] = "silu",
    a_scale: Tensor | None = None,
    b_scale: Tensor | tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(a @ b_gate) * (a @ b_up)` in one kernel.

    The activation is "silu", "gelu", "gelu_tanh", or a pointwise function of one float32 sum.

    FP8 operands take scales as in `tv.matmul`. `b_scale` is the gate's and the up weight's, or one
    tensor for both.
    """
    if fp8.is_meant(a, b_gate, a_scale, b_scale) or fp8.is_meant(a, b_up, None, None):
        return fp8.dual_matmul((a, b_gate, b_up), a_scale, b_scale, out_dtype, activation)
    if out_dtype is not None:
        _check_out_dtype(out_dtype, op.matmul.autocast(params.Params(a, a)).a)
    name = activation if isinstance(activation, str) else None
    if a.dim() != 2:  # so that an error has the caller's shapes
        p = op.dual_matmul.autocast(params.DualParams(a, b_gate, b_up))
        params.check_dual(p.a, p.b_gate, p.b_up, name)
        a, b_gate, b_up = p.a, p.b_gate, p.b_up
    if isinstance(activation, str):
        out: Tensor = op.dual_matmul(a.flatten(0, -2), b_gate, b_up, activation)[0]
    else:
        traced = tracing.trace(activation, "activation", "f", torch.float32, a)
        out = _with_activation((traced,), a.flatten(0, -2), b_gate, b_up)[0]
    return out if a.dim() == 2 else out.view(*a.shape[:-1], b_gate.shape[1])


@tracing.takes_traced
def _with_activation(functions: tuple[Traced | None], *operands: Tensor) -> Any:
    if functions[0] is None:
        return op.dual_matmul(*operands)
    return fused_op.dual_matmul(*operands, *for_an_op(functions[0]))


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> Tensor:
    """The forms of `torch.nn.functional.grouped_mm`. `offs` holds each group's end, on the device.

    With (T, K) and (G, K, N) the groups are rows, with (G, M, K) and (K, T) columns, and with
    (M, T) and (T, N) they divide the sum. Two batches of matrices need no `offs`.

    `bias` is added to the float32 sums, which `out_dtype=torch.float32` leaves unrounded. It
    broadcasts to (groups, rows, columns), except that in the first form (G, N) is a row a group.

    FP8 operands take scales as in `tv.matmul`, and as in `torch._scaled_grouped_mm`.
    """
    if isinstance(bias, Tensor) and bias.dim() < 3:
        by_group = bias.dim() == a.dim() == 2 and isinstance(b, Tensor) and b.dim() == 3
        bias = bias[:, None] if by_group else bias[(None,) * (3 - bias.dim())]
    if offs is None and isinstance(b, Tensor) and (a.dim() != 3 or a.shape[:-2] != b.shape[:-2]):
        raise ValueError(
            "without offs, a and b must be (G, M, K) and (G, K, N), but have shapes "
            f"{tuple(a.shape)} and {tuple(b.shape)}"
        )
    if fp8.is_meant(a, b, a_scale, b_scale):
        out: Tensor = fp8.grouped_matmul(a, b, a_scale, b_scale, out_dtype, offs, bias)
        return out
    float_output = out_dtype == torch.float32
    if out_dtype is not None:
        a, b, *_ = op.matmul.autocast(params.Params(a, b))
        params.check_result_dtype("out_dtype", out_dtype, a)
    if offs is not None:
        out = op.grouped_matmul(a, b, offs, bias, float_output)
    elif bias is None and not float_output:
        out = matmul(a, b)
    else:
        cast = op.grouped_matmul.autocast(params.GroupedParams(a, b, a, bias))
        p, shape = arguments.as_equal_groups(cast.a, cast.b, cast.bias)
        out = op.grouped_matmul.dispatch(p._replace(float_output=float_output)).view(shape)
    return out


def _check_out_dtype(out_dtype: torch.dtype, a: Tensor) -> None:
    if out_dtype != a.dtype:
        raise TypeError(
            f"with operands of {a.dtype}, out_dtype must be the same, not {out_dtype}: only FP8 "
            "operands, and tv.grouped_matmul, give a choice"
        )
