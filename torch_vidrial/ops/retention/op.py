"""torch.ops.vidrial.power_retention and power_retention_step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.retention import params, reference, states
from torch_vidrial.ops.retention.kernels import configs, intra_chunk, step
from torch_vidrial.ops.retention.kernels.passes import Passes
from torch_vidrial.ops.retention.params import Params, StepParams
from torch_vidrial.runtime import fallback
from torch_vidrial.runtime.gradient import KernelGradient, Tensors
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role


def _new_results(p: Params) -> tuple[Tensor, ...]:
    """The output, the final state or an empty tensor, and two for the backward alone."""
    q, (batch, length, heads, size), value_size = p.q, p.q.shape, p.v.shape[3]
    final = (
        states.shape(batch, p.k.shape[2], size, value_size) if p.return_final_state else (0,) * 4
    )
    return (
        q.new_empty((batch, length, heads, value_size)),
        q.new_empty(final, dtype=states.dtype_for(q.dtype)),
        q.new_empty(
            (batch, length if p.for_backward else 0, heads, value_size), dtype=torch.bfloat16
        ),
        q.new_empty((batch, heads, length), dtype=torch.float32),
    )


def _reference(p: Params) -> tuple[Tensor, ...]:
    out, state = reference.retention(p.q, p.k, p.v, p.log_g, p.initial_state, p.deg)
    _, nothing, *unused = _new_results(p)
    final = state if state is not None and p.return_final_state else nothing
    return out, final, *(x.zero_() for x in unused)


def _unsupported(p: Params) -> str | None:
    if p.q.numel() == 0:
        return None
    of_device = intra_chunk.forward.device_gap(p.q.get_device()) if jit.on_gpu(p.q) else None
    return configs.unsupported_reason(p.q, p.v) or of_device


def _forward(p: Params) -> Any:
    return (
        Passes(p).forward()
        if p.q.numel()
        else fallback.filled(op.name, _new_results(p), _reference(p))
    )


def _given(p: Params, results: Tensors, d_results: Tensors) -> tuple[Tensor, Tensor | None]:
    d_out, d_final = d_results
    return torch.zeros_like(
        results[0]
    ) if d_out is None else d_out, d_final if p.return_final_state else None


def _formula(p: Params, results: Tensors, d_results: Tensors, wanted: Sequence[str]) -> Any:
    return reference.gradients(p, *_given(p, results, d_results), wanted)


def _backward(p: Params, results: Tensors, d_results: Tensors, wanted: Sequence[str]) -> Any:
    if p.q.numel() == 0:
        return {
            n: x.contiguous().clone() for n, x in _formula(p, results, d_results, wanted).items()
        }
    out, _, remainders, shifts = results
    return Passes(p).backward(out, remainders, shifts, *_given(p, results, d_results), wanted)


def _visible(p: Params, results: list[Tensor]) -> Tensors:
    out, final, remainders, shifts = results
    return out, final, remainders if p.for_backward else remainders[:, :0].clone(), shifts


def _state_flops(x: Tensor, v: Tensor) -> int:
    """For every query in `x` to read a state, or for every key to add to one."""
    batch, length, heads, head_size = x.shape
    *_, features, columns = states.shape(batch, heads, head_size, v.shape[3])
    return 2 * batch * length * heads * features * columns


def _flops(p: Params, backward: bool, with_final: bool) -> int:
    """The cheaper of the attention form and the recurrent form, whatever the chunks are."""
    (batch, length, heads, head_size), value_size = p.q.shape, p.v.shape[3]
    per_score = 2 * (3 * head_size + 2 * value_size if backward else head_size + value_size)
    attention = batch * heads * length * length * per_score
    if p.deg != 2:
        return attention
    reads, adds = (_state_flops(x, p.v) * (1 + backward) for x in (p.q, p.k))
    attention += (0 if p.initial_state is None else reads) + (adds if with_final else 0)
    return torch.sym_min(attention, reads + adds)


op: Op[Params] = Op(
    "vidrial::power_retention",
    Params,
    returns=tuple[Tensor, Tensor, Tensor, Tensor],
    results={
        "out": Role("b-h-", grad=True),
        "final_state": Role("bh--", grad=True),
        "remainders": Role("b-h-"),
        "shifts": Role("bh-"),
    },
    check=params.check,
    fake=_new_results,
    reference=_reference,
    kernels=[_forward],
    unsupported=_unsupported,
    gradient=KernelGradient(
        _backward,
        save=lambda p, results, wanted: (p, (results[0], None, *results[2:])),
        for_backward=lambda p: p._replace(for_backward=True),
        visible=_visible,
        formula=_formula,
        flops=lambda p, d_results: _flops(
            p, True, p.return_final_state and d_results[1] is not None
        ),
    ),
    flops=lambda p: _flops(p, False, p.return_final_state),
)

step_op: Op[StepParams] = Op(
    "vidrial::power_retention_step",
    StepParams,
    results={"out": Role("b-h-")},
    check=params.check_step,
    fake=step.new_result,
    reference=reference.step,
    kernels=[step.by_a_copy, step.step],
    mutates=("state",),
    forward_only=lambda p: (
        "power_retention_step is forward only: call it under torch.no_grad(), "
        "or train with power_retention"
    ),
    flops=lambda p: _state_flops(p.q, p.v) + _state_flops(p.k, p.v),
)
