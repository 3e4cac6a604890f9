"""torch.ops.vidrial.matmul, dual_matmul and grouped_matmul. Their gradients are products too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.matmul import params, reference
from torch_vidrial.ops.matmul.kernels import dual, dual_gradients, grouped, product, skinny
from torch_vidrial.ops.matmul.kernels.planning import is_transposed
from torch_vidrial.ops.matmul.params import (
    DualGradientParams,
    DualParams,
    FusedDualParams,
    FusedParams,
    GroupedParams,
    Params,
)
from torch_vidrial.runtime.gradient import Gradient, Tensors
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role


def _product(*inputs: Any) -> Any:
    return matmul.dispatch(Params(*inputs))  # with no autocast: the forward has chosen the dtype


def _like(weight: Tensor | None, multiply: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    """multiply(x, y), in the order of the weight whose gradient it is. Autograd would copy it."""
    transposed = weight is not None and is_transposed(weight)
    return multiply(y.mT, x.mT).mT if transposed else multiply(x, y)


def save_operands(p: Any, results: Tensors, wanted: Sequence[str]) -> tuple[Any, Tensors]:
    """Each is needed for the other's gradient. Grouped weights also give their own its order."""
    weights = [name for name in "ab" if type(p) is GroupedParams and getattr(p, name).dim() == 3]
    unneeded = (name for name, other in ("ab", "ba") if other not in wanted and name not in weights)
    return p._replace(**dict.fromkeys(unneeded)), ()


def product_backward(
    p: Params | FusedParams, results: Tensors, d_results: Tensors, wanted: Sequence[str]
) -> Any:
    (d_out,), found = d_results, {}
    if "a" in wanted:
        found["a"] = _product(d_out, p.b.mT, p.m, p.k, p.n)
    if "b" in wanted:
        found["b"] = _product(p.a.mT, d_out, p.k, p.n, p.m)
    return found


matmul: Op[Params] = Op(
    "vidrial::matmul",
    Params,
    results={"out": Role("bmn", grad=True)},
    check=params.check,
    fake=product.new_result,
    reference=reference.product,
    kernels=[skinny.if_preferred, product.product],
    gradient=Gradient(product_backward, save_operands),
    flops=lambda p: 2 * p.a.numel() * p.b.shape[-1],
    repeatable=True,
)

dual_gradient: Op[DualGradientParams] = Op(
    "vidrial::_dual_gradients",
    DualGradientParams,
    results={"d_products": Role("-mn")},
    fake=lambda p: p.products.new_empty(p.products.shape),
    reference=reference.dual_gradients,
    kernels=[dual_gradients.of_products],
    repeatable=True,
)


def dual_backward(
    p: DualParams | FusedDualParams, results: Tensors, d_results: Tensors, wanted: Sequence[str]
) -> Any:
    (products,), (d_out, d_products) = results, d_results  # only a second derivative has the last
    if d_out is not None:
        through_out = dual_gradient(d_out, products, p.activation, *p.traced)
        d_products = through_out if d_products is None else through_out + d_products
    (d_gate, d_up), found = d_products, {}
    if "a" in wanted:
        found["a"] = _product(d_gate, p.b_gate.mT) + _product(d_up, p.b_up.mT)
    for name, d_product in ("b_gate", d_gate), ("b_up", d_up):
        if name in wanted:
            found[name] = _like(getattr(p, name), _product, p.a.mT, d_product)
    return found


DUAL_GRADIENT = Gradient(
    dual_backward,
    save=lambda p, results, wanted: (p, results[1:]),
    for_backward=lambda p: p._replace(for_backward=True),
    visible=lambda p, results: results[: 1 + p.for_backward],
)

dual_matmul: Op[DualParams] = Op(
    "vidrial::dual_matmul",
    DualParams,
    returns=list[Tensor],
    results={"out": Role("mn", grad=True), "products": Role("-mn", grad=True)},
    check=params.check_dual_matrix,
    fake=dual.new_results,
    reference=reference.dual_matmul,
    kernels=[dual.dual],
    gradient=DUAL_GRADIENT,
    flops=lambda p: 4 * p.a.numel() * p.b_gate.shape[-1],
    repeatable=True,
)


def _grouped_backward(
    p: GroupedParams, results: Tensors, d_results: Tensors, wanted: Sequence[str]
) -> Any:
    def multiply(x: Tensor, y: Tensor) -> Any:
        return grouped_matmul.dispatch(GroupedParams(x, y, p.offs))

    a, b = (x if x is not None and x.dim() == 3 else None for x in (p.a, p.b))
    (d_out,), found = d_results, {}
    if p.bias is not None and "bias" in wanted:
        if a is not None:
            d_bias = _bias_gradient(d_out.mT, p.bias.mT, p.offs, a.dtype).mT
        else:
            d_bias = d_out if b is None else _bias_gradient(d_out, p.bias, p.offs, b.dtype)
        found["bias"] = d_bias.sum_to_size(p.bias.shape).to(p.bias.dtype)
    operand = p.b if p.a is None else p.a
    if operand is not None and operand.dtype != d_out.dtype:
        d_out = d_out.to(operand.dtype)
    if "a" in wanted:
        found["a"] = _like(a, multiply, d_out, p.b.mT)
    if "b" in wanted:
        found["b"] = _like(b, multiply, p.a.mT, d_out)
    return found


def _bias_gradient(d_out: Tensor, bias: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    """For groups of rows and operands of `dtype`, before the sum over what else is broadcast."""
    rows = d_out.shape[0]
    if bias.shape[1] != 1:
        live = torch.arange(rows, device=offs.device)[:, None] < offs[-1:]
        return d_out.where(live.any(1, keepdim=True), 0)[None]

    def of_each_group(x: Tensor) -> Any:
        ones = x.new_ones((rows, 8))[:, :1].mT  # so that each starts on 16 bytes
        return grouped_matmul.dispatch(GroupedParams(ones, x, offs, float_output=True))

    if d_out.dtype == dtype:
        sums: Tensor = of_each_group(d_out)
    else:  # the kernels take float32 as two parts
        high = d_out.bfloat16()
        sums = of_each_group(high) + of_each_group((d_out - high).bfloat16())
    return sums


def _grouped_dims(p: GroupedParams) -> dict[str, str]:
    """The dimension that `offs` divides stays whole, and so do the groups."""
    forms = {(2, 3): "-k -kn -n", (3, 2): "-mk k- m-", (2, 2): "m- -n -mn"}
    dims = dict(zip(("a", "b", "out"), forms[p.a.dim(), p.b.dim()].split(), strict=True))
    if p.bias is None:
        return dims
    # K stays whole too, for each partial sum would get the bias.
    own = ("-" if n == 1 else x for n, x in zip(p.bias.shape[1:], dims["out"][-2:], strict=True))
    return {name: x.replace("k", "-") for name, x in dims.items()} | {"bias": "-" + "".join(own)}


grouped_matmul: Op[GroupedParams] = Op(
    "vidrial::grouped_matmul",
    GroupedParams,
    check=params.check_grouped,
    fake=grouped.new_result,
    reference=reference.grouped_matmul,
    kernels=[grouped.grouped],
    gradient=Gradient(_grouped_backward, save_operands),
    dims=_grouped_dims,
    # In each form the groups divide one dimension of a single product.
    flops=lambda p: 2 * p.a.shape[-2] * p.a.shape[-1] * p.b.shape[-1],
    repeatable=True,
)
