"""torch.ops.vidrial.nvfp4_matmul. The conversions are ops in the short form, in kernels/."""

from torch_vidrial.ops.nvfp4 import params, reference
from torch_vidrial.ops.nvfp4.kernels.product import product
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role

matmul: Op[params.Params] = Op(
    "vidrial::nvfp4_matmul",
    params.Params,
    results={"out": Role("mn")},
    check=params.check,
    fake=lambda p: p.a.new_empty((p.a.shape[0], p.codes.shape[0])),
    reference=lambda p: reference.matmul(*p),
    kernels=[lambda p: product(*p)],
    forward_only=lambda p: "tv.nvfp4.matmul is forward only: to train, use tv.nvfp4.dequantize",
    flops=lambda p: 2 * p.a.numel() * p.codes.shape[0],
    repeatable=True,
)
