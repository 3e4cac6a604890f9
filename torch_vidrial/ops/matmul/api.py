"""`tv.matmul`, `tv.dual_matmul` and `tv.grouped_matmul`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.ops.matmul import derivatives, fused_op, op, params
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
) -> Tensor:
    """`a[..., :m, :k] @ b[..., :k, :n]`, padded with zeros to the shape of `a @ b`.

    The sizes are integer tensors on the device, each with no dimensions or with those of the batch.
    They are never read on the host, so one CUDA graph serves them all.

    `epilogue(x, row, col)` is a pointwise function of each float32 sum and its place in its matrix.
    It may index tensors, as in `lambda x, row, col: F.gelu(x + bias[col])`.
    """
    p = op.matmul.autocast(params.Params(a, b, m, n, k))
    if epilogue is not None:
        traced = tracing.trace(epilogue, "epilogue", "fii", torch.float32, p.a)
        out: Tensor = _with_epilogue((traced,), *p)[0]
    elif isinstance(b, Tensor) and a.dim() == b.dim() == 2:
        out = op.matmul.dispatch(p)
    else:
        p, shape = _with_one_batch(p)
        out = op.matmul.dispatch(p).view(shape)
    return out


def _with_one_batch(p: params.Params) -> tuple[params.Params, tuple[int, ...]]:
    """Or with none, where it folds into the rows. The shape is the result's."""
    a, b, m, n, k = p
    params.check_operands(a, b)
    batch = tuple(a.shape[:-2]) if b.dim() == 2 else _common_batch(a, b)
    params.check_sizes((m, n, k), a, batch)
    shape = (*batch, a.shape[-2], b.shape[-1])
    # A DTensor cannot fold every sharded dimension into the rows.
    whole = all(getattr(x, "dim", a.dim()) >= a.dim() - 1 for x in getattr(a, "placements", ()))
    folds = b.dim() == 2 and m is None and whole
    if folds and all(size is None or size.dim() == 0 for size in (n, k)):
        # As one product, the gradient of b is summed in float32 and needs no copy for each batch.
        return params.Params(a.flatten(0, -2), b, None, n, k), shape
    a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    sizes = (x if x is None or x.dim() < 2 else x.flatten() for x in (m, n, k))
    return params.Params(a, b, *sizes), shape


@tracing.takes_traced
def _with_epilogue(functions: tuple[Traced | None], *inputs: Any) -> list[Tensor]:
    (traced,), p = functions, params.Params(*inputs)
    if traced is None:
        return [matmul(p.a, p.b, m=p.m, n=p.n, k=p.k)]
    if isinstance(p.b, Tensor) and p.a.dim() == p.b.dim() == 2:
        return [fused_op.matmul.dispatch(params.FusedParams(*p, *for_an_op(traced)))[0]]
    (p, shape), graph = _with_one_batch(p), traced.graph
    # Each value of `matrix_rows` has a replay of its own.
    counts_rows = p.a.dim() == 2 and any(derivatives.ROW in x for x in graph.dependencies[3:])
    own: Any = *for_an_op(traced), shape[-2] if counts_rows else 0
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
    a: Tensor, b_gate: Tensor, b_up: Tensor, *, activation: str | Callable[..., Any] = "silu"
) -> Tensor:
    """`activation(a @ b_gate) * (a @ b_up)` in one kernel.

    The activation is "silu", "gelu", "gelu_tanh", or a pointwise function of one float32 sum.
    """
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
) -> Tensor:
    """The forms of `torch.nn.functional.grouped_mm`. `offs` holds each group's end, on the device.

    With (T, K) and (G, K, N) the groups are rows, with (G, M, K) and (K, T) columns, and with
    (M, T) and (T, N) they divide the sum. Two batches of matrices need no `offs`.

    `bias` is added to the float32 sums, which `out_dtype=torch.float32` leaves unrounded. It
    broadcasts to (groups, rows, columns), except that in the first form (G, N) is a row a group.
    """
    if isinstance(bias, Tensor) and bias.dim() < 3:
        by_group = bias.dim() == a.dim() == 2 and isinstance(b, Tensor) and b.dim() == 3
        bias = bias[:, None] if by_group else bias[(None,) * (3 - bias.dim())]
    float_output = out_dtype == torch.float32
    if out_dtype is not None:
        a, b, *_ = op.matmul.autocast(params.Params(a, b))
        params.check_result_dtype("out_dtype", out_dtype, a)
    if offs is not None:
        out: Tensor = op.grouped_matmul(a, b, offs, bias, float_output)
        return out
    if isinstance(b, Tensor) and (a.dim() != 3 or a.shape[:-2] != b.shape[:-2]):
        raise ValueError(
            "without offs, a and b must be (G, M, K) and (G, K, N), but have shapes "
            f"{tuple(a.shape)} and {tuple(b.shape)}"
        )
    if bias is None and not float_output:
        return matmul(a, b)
    return _as_equal_groups(a, b, bias, float_output)


def _as_equal_groups(a: Tensor, b: Tensor, bias: Tensor | None, float_output: bool) -> Tensor:
    count, rows = a.shape[:2]
    offs = torch.arange(1, count + 1, device=a.device) * rows
    p = op.grouped_matmul.autocast(params.GroupedParams(a, b, offs, bias, float_output))
    params.check_operands(p.a, p.b)
    shape, bias = (count, rows, b.shape[-1]), p.bias
    if bias is not None:
        params.check_bias(bias, p.a, shape)
        if bias.shape[1] != 1:
            bias = bias.expand(count, -1, -1).flatten(0, 1)[None]
    out: Tensor = op.grouped_matmul.dispatch(p._replace(a=p.a.flatten(0, 1), bias=bias))
    return out.view(shape)


def _common_batch(a: Tensor, b: Tensor) -> tuple[int, ...]:
    pairs = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if any(x != y and x != 1 and y != 1 for x, y in pairs):
        raise ValueError(
            f"the batches of a and b do not broadcast: {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
