"""torch.ops.vidrial.causal_conv1d and causal_conv1d_update."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.built_in import LARGEST_COUNT, unsupported_dtype
from torch_vidrial.ops.causal_conv1d import params, reference
from torch_vidrial.ops.causal_conv1d.kernels import passes
from torch_vidrial.ops.causal_conv1d.kernels.update import update
from torch_vidrial.ops.causal_conv1d.params import Params, UpdateParams, new_like
from torch_vidrial.ops.conv.kernels.depthwise_sums import sums
from torch_vidrial.runtime.gradient import KernelGradient, Tensors
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role

WIDEST = 32  # a thread keeps the weights, their gradients and a halo in registers


def _unsupported(p: Params | UpdateParams) -> str | None:
    for x in p.x, p.weight, p[1]:
        if reason := unsupported_dtype(x.dtype, takes_float32=True):
            return reason
    if p.weight.shape[1] > WIDEST:
        return f"its kernels take widths up to {WIDEST}"
    batch, channels, length = p.x.shape
    if length > LARGEST_COUNT or batch * channels * (length // 32 + 1) > 4 * LARGEST_COUNT - 128:
        return "the length is over 2^29, or there are 2^31 tiles"
    return update.device_gap(p.x.get_device()) if jit.on_gpu(p.x) else None


def _flops(p: Params | UpdateParams) -> int:
    return 2 * p.x.numel() * p.weight.shape[1]


def _reaches(p: Params) -> Tensor | None:
    return None if p.cu_seqlens is None else passes.find_reaches(p.cu_seqlens, p.x)


def _new_gradient(p: Params, name: str) -> Tensor:
    like: Tensor = getattr(p, name)
    return new_like(like) if name == "x" else like.new_empty(like.shape)


def _backward(p: Params, results: Tensors, d_results: Tensors, wanted: Sequence[str]) -> Any:
    if p.x.numel() == 0:
        return {name: _new_gradient(p, name).zero_() for name in wanted}
    *d_x, parts = passes.backward(p, _reaches(p), d_results[0], "x" in wanted)
    found = dict(zip(["x"], d_x, strict=False))
    if set(wanted) != {"x"}:
        found["weight"], found["bias"] = sums(parts, p.weight)
    return found


op: Op[Params] = Op(
    "vidrial::causal_conv1d",
    Params,
    results={"out": Role("bc-", grad=True)},
    check=params.check,
    fake=lambda p: new_like(p.x),
    reference=reference.causal_conv1d,
    kernels=[lambda p: passes.forward(p, _reaches(p)) if p.x.numel() else new_like(p.x)],
    unsupported=_unsupported,
    gradient=KernelGradient(
        _backward,
        save=lambda p, results, wanted: (p, (None,)),
        fake=_new_gradient,
        flops=lambda p, d_results: 2 * _flops(p),
    ),
    dims=lambda p: {} if p.cu_seqlens is None else {"x": "-c-", "out": "-c-"},
    flops=_flops,
    repeatable=True,
)

update_op: Op[UpdateParams] = Op(
    "vidrial::causal_conv1d_update",
    UpdateParams,
    results={"out": Role("-c-")},
    check=params.check_update,
    fake=lambda p: new_like(p.x),
    reference=reference.update,
    kernels=[update],
    unsupported=_unsupported,
    mutates=("conv_state",),
    forward_only=lambda p: (
        "causal_conv1d_update is forward only: call it under torch.no_grad(), "
        "or train with causal_conv1d"
    ),
    flops=_flops,
    repeatable=True,
)
