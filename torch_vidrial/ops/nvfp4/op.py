"""The NVFP4 products in torch.ops.vidrial. The public conversions are short forms, in kernels/."""

from collections.abc import Callable
from typing import Any

from torch_vidrial.ops.nvfp4 import params, reference
from torch_vidrial.ops.nvfp4.kernels import conversion, expanded, product
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role


def _flops(p: params.Product) -> int:
    return 2 * p.a.numel() * p.lines * len(p.weights)


def _whole_k_if_biased(p: Any) -> dict[str, str]:
    """Each partial sum would get the bias."""
    if getattr(p, "bias", None) is None:
        return {}
    rows, weight = ("m-", "n-") if isinstance(p, params.Params) else ("--", "-n-")
    return {"a": rows, "codes": weight, "scales": weight}


def _product(
    name: str, kind: Callable[..., Any], check: Callable[[Any], None], out: str
) -> Op[Any]:
    public = name.removeprefix("_").replace("nvfp4_", "tv.nvfp4.").replace("fused_", "")
    return Op(
        f"vidrial::{name}",
        kind,
        results={"out": Role(out)},
        check=check,
        fake=lambda p: p.product().new_result(),
        reference=lambda p: reference.product(p.product()),
        kernels=[
            lambda p: expanded.if_preferred(p.product()),
            lambda p: product.product(p.product()),
        ],
        forward_only=lambda p: f"{public} is forward only: to train, use tv.nvfp4.dequantize",
        dims=_whole_k_if_biased,
        flops=lambda p: _flops(p.product()),
        repeatable=True,
    )


matmul = _product("nvfp4_matmul", params.Params, params.check, "mn")
grouped_matmul = _product("nvfp4_grouped_matmul", params.GroupedParams, params.check_grouped, "-n")
dual_matmul = _product("nvfp4_dual_matmul", params.DualParams, params.check_dual, "mn")
fused_dual_matmul = _product(
    "_nvfp4_fused_dual_matmul", params.FusedDualParams, params.check_dual, "mn"
)

expand: Op[params.ExpandParams] = Op(
    "vidrial::_nvfp4_expand",
    params.ExpandParams,
    results={"out": Role("bmk")},
    check=lambda p: params.check_blocks(p.codes, p.scales),
    fake=lambda p: conversion.new_values(p.codes, p.dtype),
    reference=reference.expand,
    kernels=[conversion.expand],
    repeatable=True,
)
