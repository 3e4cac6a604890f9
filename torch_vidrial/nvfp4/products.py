"""The products of NVFP4 weights. All are forward only."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.nvfp4.conversion import Quantized, as_bytes
from torch_vidrial.ops.matmul.params import check_result_dtype
from torch_vidrial.ops.nvfp4 import op, params
from torch_vidrial.tracing import Traced


def matmul(
    a: Tensor | Quantized,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear(a, weight, bias)`.

    The result has a's dtype, or float32 if `out_dtype` says so. With NVFP4 activations it has
    bfloat16, unless `out_dtype` or autocast names another.
    """
    weight = as_bytes(codes, scales, global_scale)
    a, a_global_scale = _activations(a, out_dtype)
    if a.dim() != 2:  # so that an error has the caller's shapes
        params.check_quantized(*weight, leading=())
        params.check_activations(a, codes)
    p = params.Params(_rows(a), *weight, a_global_scale, bias, out_dtype == torch.float32)
    return _with_leading_dims(_run(op.matmul, p, out_dtype), a)


def grouped_matmul(
    a: Tensor | Quantized,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    *,
    offs: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Groups of the rows of a (T, K) `a`, each through its own of the (G, N, K) weights.

    `offs` holds each group's end, on the device. Rows after the last one give zeros.
    """
    if isinstance(bias, Tensor) and bias.dim() == 3:  # as tv.grouped_matmul takes it
        bias = bias.squeeze(1)
    a, a_global_scale = _activations(a, out_dtype)
    weights, float_output = as_bytes(codes, scales, global_scale), out_dtype == torch.float32
    p = params.GroupedParams(a, *weights, offs, a_global_scale, bias, float_output)
    return _run(op.grouped_matmul, p, out_dtype)


def dual_matmul(
    a: Tensor | Quantized,
    gate: Quantized,
    up: Quantized,
    *,
    activation: str | Callable[..., Any] = "silu",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(F.linear(a, gate)) * F.linear(a, up)`, which rounds only the result.

    The activation is "silu", "gelu", "gelu_tanh", or a pointwise function of one float32 sum.
    """
    if out_dtype == torch.float32:
        raise TypeError("the out_dtype of a dual product cannot be torch.float32")
    gate_bytes, up_bytes = _unpacked("gate", gate), _unpacked("up", up)
    a, a_global_scale = _activations(a, out_dtype)
    if a.dim() != 2:
        params.check_gate_and_up(gate_bytes, up_bytes)
        params.check_activations(a, gate_bytes[0])
    p = params.DualParams(_rows(a), *gate_bytes, *up_bytes, a_global_scale)
    if isinstance(activation, str):
        out = _run(op.dual_matmul, p._replace(activation=activation), out_dtype)
    else:
        p = _cast(op.dual_matmul, p, out_dtype)
        traced = tracing.trace(activation, "activation", "f", torch.float32, a)
        out = _with_activation((traced,), *p[:-1])[0]
    return _with_leading_dims(out, a)


@tracing.takes_traced
def _with_activation(functions: tuple[Traced | None], *operands: Any) -> list[Tensor]:
    if functions[0] is None:
        return [op.dual_matmul(*operands)]
    return [op.fused_dual_matmul(*operands, *functions[0])]


def _unpacked(name: str, quantized: Any) -> params.Weight:
    if not isinstance(quantized, tuple | list) or len(quantized) != 3:
        raise TypeError(
            f"{name} must be a tv.nvfp4.Quantized of codes, scales and global_scale, "
            f"not {type(quantized).__name__}"
        )
    return as_bytes(*quantized)


def _activations(a: Any, out_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """In 16 bits or more, and the global scale that each of their rows still lacks."""
    if isinstance(a, Tensor):
        return a, None
    if not isinstance(a, tuple | list):
        raise TypeError(f"a must be a tensor or a tv.nvfp4.Quantized, not {type(a).__name__}")
    codes, scales, global_scale = _unpacked("a", a)
    params.check_quantized(codes, scales, global_scale, of="a.")
    expanded = op.expand(_rows(codes), _rows(scales), out_dtype == torch.float16)
    by_row = global_scale[..., None] if global_scale.numel() != 1 else global_scale
    by_row = by_row.expand(codes.shape[:-1])
    if codes.dim() == 2:
        return expanded, by_row
    return expanded.unflatten(0, codes.shape[:-1]), by_row.flatten()


def _cast(product: Any, p: Any, out_dtype: torch.dtype | None) -> Any:
    p = product.autocast(p)
    if out_dtype is not None:
        check_result_dtype("out_dtype", out_dtype, p.a)
    return p


def _run(product: Any, p: Any, out_dtype: torch.dtype | None) -> Tensor:
    out: Tensor = product.dispatch(_cast(product, p, out_dtype))
    return out


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x[None].flatten(0, -2)


def _with_leading_dims(out: Tensor, a: Tensor) -> Tensor:
    return out if a.dim() == 2 else out.view(*a.shape[:-1], out.shape[1])
