"""The private ops of the FP8 products."""

from functools import partial

from torch_vidrial.ops.matmul.fp8 import params, reference
from torch_vidrial.ops.matmul.fp8.kernels import plans
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role

_FORWARD_ONLY = (
    "a product of FP8 operands is forward only: to train, call it in a torch.autograd.Function "
    "whose backward quantises as your recipe does"
)

_product = partial(
    Op, results={"out": Role("---")}, forward_only=lambda p: _FORWARD_ONLY, repeatable=True
)

matmul: Op[params.Params] = _product(
    "vidrial::_fp8_matmul",
    params.Params,
    check=params.check,
    fake=plans.new_result,
    reference=reference.matmul,
    kernels=[plans.product],
    flops=lambda p: 2 * p.a.numel() * p.b.shape[-1],
)

dual_matmul: Op[params.DualParams] = _product(
    "vidrial::_fp8_dual_matmul",
    params.DualParams,
    check=params.check_dual,
    fake=plans.new_result,
    reference=reference.dual_matmul,
    kernels=[plans.dual],
    flops=lambda p: 4 * p.a.numel() * p.b_gate.shape[-1],
)

grouped_matmul: Op[params.GroupedParams] = _product(
    "vidrial::_fp8_grouped_matmul",
    params.GroupedParams,
    check=params.check_grouped,
    fake=plans.new_grouped_result,
    reference=reference.grouped_matmul,
    kernels=[plans.grouped],
    flops=lambda p: 2 * p.a.shape[-2] * p.a.shape[-1] * p.b.shape[-1],
)
