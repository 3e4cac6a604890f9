"""torch.ops.vidrial.attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.attention import fallback, params, reference
from torch_vidrial.ops.attention.kernels import decode, fp8, passes, variants
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.runtime.gradient import KernelGradient
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role

_RESULTS = {
    "out": Role("bh--", grad=True),
    "lse": Role("bh-", grad=True),
    "statistics": Role("bh--"),
    "remainder": Role("bh--"),
}


def _unsupported(p: Params) -> str | None:
    of_device = forward.device_gap(p.q.get_device()) if jit.on_gpu(p.q) else None
    return variants.unsupported_tensors(p) or of_device


def _dims(p: Params) -> dict[str, str]:
    """Pages and packed sequences have no batch."""
    if p.q_offsets is None:
        return {} if p.page_table is None else {"k": "-h--", "v": "-h--"}
    return {name: role.dims.replace("b", "-") for name, role in (op.roles | _RESULTS).items()}


def _forward_only(p: Params) -> str | None:
    if p.precision is not None:  # at once, or a training run would find out only in its backward
        raise NotImplementedError(
            f'attention with precision="{p.precision}" is forward only, but its inputs require '
            "gradients: call it under torch.no_grad()"
        )
    if p.k_scale is not None:
        return "attention with an FP8 cache is forward only"
    return None if p.page_table is None else "attention with a page_table is forward only"


def _save(p: Params, results: Sequence[Any], wanted: Sequence[str]) -> tuple[Params, Sequence[Any]]:
    """A caller may change the log-sum-exp in place, so it is kept only where it is needed."""
    out, lse, statistics, remainder = results
    return p, (out, lse if "sinks" in wanted else None, statistics, remainder)


def _scores(p: Params) -> int:
    """Offsets are read, as for PyTorch's op. If they cannot be, the lengths count as equal."""
    batch, heads, queries, keys, *_ = p.sizes
    if p.q_offsets is None or p.kv_offsets is None:
        return batch * heads * queries * keys
    offsets = (p.q_offsets, queries), (p.kv_offsets, keys)
    has_values = all(type(x) is Tensor and not x.is_meta for x, _ in offsets)
    if not has_values or (p.q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return heads * (queries * keys // torch.sym_max(p.sequences, 1))
    rows, cols = (x.clamp(0, most).diff().tolist() for x, most in offsets)
    return heads * sum(m * n for m, n in zip(rows, cols, strict=True))


def forward_flops(p: Params) -> int:
    return 2 * _scores(p) * (p.q.shape[3] + p.v.shape[3])


def backward_flops(p: Params) -> int:
    """It finds the scores again, and two gradients for each product of the forward."""
    return 2 * _scores(p) * (3 * p.q.shape[3] + 2 * p.v.shape[3])


op: Op[Params] = Op(
    "vidrial::attention",
    Params,
    returns=list[Tensor],
    results=_RESULTS,
    check=params.check,
    fake=variants.new_results,
    reference=reference.results,
    kernels=[decode.if_preferred, fp8.if_preferred, forward],
    unsupported=_unsupported,
    fallback=fallback.fused,
    gradient=KernelGradient(
        passes.backward,
        save=_save,
        for_backward=lambda p: p._replace(for_backward=True),
        visible=lambda p, results: results if p.for_backward else results[: 1 + p.return_lse],
        fake=passes.new_gradient,
        reference=passes.backward,  # on the CPU each kernel runs its formula, in linear memory
        flops=lambda p, d_results: backward_flops(p),
    ),
    forward_only=_forward_only,
    dims=_dims,
    flops=forward_flops,
    repeatable=True,
)
