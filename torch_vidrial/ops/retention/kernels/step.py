"""One token against a user's state, csrc/vidrial/retention/step.cuh."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit.call import Call
from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.retention import reference, states
from torch_vidrial.ops.retention.kernels import cases, configs, ends
from torch_vidrial.ops.retention.params import StepParams

# A head of a group takes less shared memory than this.
_BYTES_A_HEAD = 3584


@dataclass(frozen=True)
class Spec(configs.Sizes):
    group: int


def new_result(p: StepParams) -> Tensor:
    return p.q.new_empty((*p.q.shape[:3], p.v.shape[3]))


def _fits(state: Tensor) -> bool:
    """The kernel moves 16 bytes at a time."""
    starts = state.storage_offset(), *(state.stride(dim) for dim in (0, 1) if state.shape[dim] > 1)
    return ends.is_contiguous(state) and all(start % 4 == 0 for start in starts)


def by_a_copy(p: StepParams) -> Any:
    """The op's result, or None if the kernel can update the state where it lies."""
    state = p.state
    in_place = _fits(state) and state.data_ptr() % 16 == 0
    if in_place or state.numel() == 0 or configs.unsupported_reason(p.q, p.v):
        return None
    copy = state.new_empty(state.shape).copy_(state)
    out = step(p._replace(state=copy))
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
    q, last_k, last_v = (x.transpose(1, 2)[:, -1:] for x in tokens)
    return (StepParams(q, last_k, last_v, -k.mT[:, None, :, 0, 0].abs(), state),)


@configs.define(
    "power_retention_step", "step", "Step", mutates=("state",), reference=reference.step,
    example=cases.example_of(_inputs), listed_as="retention_step",
)  # fmt: skip
def step(p: StepParams) -> Call[Tensor]:
    (q, k, v, log_g, state), out = p, new_result(p)
    (batch, _, heads, head_size), (key_heads, value_size) = q.shape, v.shape[2:]
    if reason := configs.unsupported_reason(q, v):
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
