"""torch.ops.vidrial.power_retention_step, on csrc/vidrial/retention/step.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.retention import cases, checks, configs, ends, reference, states
from torch_vidrial.tuning.call import Call

# A head of a group takes less shared memory than this.
_BYTES_A_HEAD = 3584


@dataclass(frozen=True)
class Spec(configs.Sizes):
    group: int


def _formula(q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None, state: Tensor) -> Tensor:
    out, final = reference.retention(q, k, v, log_g, state, 2)
    assert final is not None
    state.copy_(final)
    return out


def _fits(state: Tensor) -> bool:
    """The kernel moves 16 bytes at a time."""
    starts = state.storage_offset(), *(state.stride(dim) for dim in (0, 1) if state.shape[dim] > 1)
    return ends.is_contiguous(state) and all(start % 4 == 0 for start in starts)


def _by_a_copy(q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None, state: Tensor) -> Any:
    if state.dim() == 4 and _fits(state) and state.data_ptr() % 16 == 0:
        return None
    checks.check_step(q, k, v, log_g, state)
    if state.numel() == 0 or configs.gap(q, v):
        return None
    copy = torch.empty(state.shape, dtype=state.dtype, device=state.device).copy_(state)
    out = step(q, k, v, log_g, copy)
    state.copy_(copy)
    return out


def _inputs(problem: cases.Problem) -> tuple[Any, ...]:
    heads = problem.key_heads
    tokens = (
        problem.tokens(problem.heads),
        problem.tokens(heads),
        problem.tokens(heads, values=True),
    )
    k, v = (x[:, :, :64].float() for x in tokens[1:])
    state = states.features(k, of_query=False).mT @ states.with_ones(v)
    return *(x.transpose(1, 2)[:, -1:] for x in tokens), -k.mT[:, None, :, 0, 0].abs(), state


@configs.define(
    "power_retention_step", "step", "Step", mutates=("state",), reference=_formula,
    instead=_by_a_copy, example=cases.example_of(_inputs),
)  # fmt: skip
def step(q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None, state: Tensor) -> Call[Tensor]:
    checks.check_step(q, k, v, log_g, state)
    (batch, _, heads, head_size), (key_heads, value_size) = q.shape, v.shape[2:]
    out = q.new_empty((batch, 1, heads, value_size))
    if jit.on_host(q) or not isinstance(batch + heads + key_heads + head_size + value_size, int):
        return Call(out)
    if reason := configs.gap(q, v):
        return Call(out, unsupported=reason)
    if out.numel() == 0:
        return Call(out)
    group = heads // key_heads
    most = jit.target_of(q.get_device()).shared_bytes // _BYTES_A_HEAD if jit.on_gpu(q) else group
    if group > most:
        return Call(out, unsupported=f"more than {most} heads share a key head")
    if not _fits(state):  # the op itself goes by a copy
        return Call(out, unsupported="the state is not contiguous and aligned")

    count, parts = batch * key_heads, ends.parts_of(state)
    partial = state.new_empty((count, parts, group, value_size + 1))
    gates = None if log_g is None else log_g[:, 0].float()
    arguments = q[:, 0], k[:, 0], v[:, 0], gates, state, out[:, 0], partial
    spec, counters = Spec(q.dtype, head_size, value_size, group), live_sizes.new_counters(q, count)
    return Call(out, spec, (*arguments, counters), lambda tuning, gpu: count * parts)


@step.on_autograd
def _refuse(*inputs: Any) -> None:
    raise NotImplementedError(
        "power_retention_step is forward only: call it under torch.no_grad(), "
        "or train with power_retention"
    )
