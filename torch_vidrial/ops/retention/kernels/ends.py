"""The tokens next to a user's state, in float32: csrc/vidrial/retention/ends.cuh."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.kernels import cases, chunks, configs
from torch_vidrial.ops.retention.kernels.gates import Gates

# So many exact weights all but never sum to as little as the rounding of the others.
TOKENS = 16
_SLAB_CELLS = 8192
_BLOCKS_TO_FILL_A_GPU = 2048


@dataclass(frozen=True)
class Spec(configs.Sizes):
    tokens: int = TOKENS


def parts_of(state: Tensor) -> int:
    """How many blocks share each head's state. They get equal numbers of slabs."""
    batch, heads, rows, columns = state.shape
    slabs = chunks.tiles(rows * (columns - 1), _SLAB_CELLS)
    return chunks.tiles(
        slabs, chunks.tiles(slabs, chunks.tiles(_BLOCKS_TO_FILL_A_GPU, batch * heads))
    )


def is_contiguous(state: Tensor) -> bool:
    """Each head's part, that is."""
    return state.stride()[2:] == (state.shape[3], 1)


def check_contiguous(state: Tensor) -> None:
    if not is_contiguous(state):
        raise ValueError(f"this kernel needs a contiguous state, not strides of {state.stride()}")


def _first_formula(
    q: Tensor,
    state: Tensor,
    numerators: Tensor,
    denominators: Tensor,
    centers: Tensor,
    within: Tensor,
    bases: Tensor,
) -> None:
    q, heads = q[:, :, :TOKENS].to(state.dtype), q.shape[1]
    decays = (2 * Gates(within, bases).before(heads)[..., 1 : 1 + q.shape[2], None]).exp2()
    sums = states.read(q, state.repeat_interleave(heads // state.shape[1], 1)) * decays
    sums[..., :-1] -= sums[..., -1:] * centers[:, :, :1].repeat_interleave(
        heads // state.shape[1], 1
    )
    numerators[:, :, :TOKENS], denominators[:, :, :TOKENS] = sums[..., :-1], sums[..., -1]


def _first_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    inter = problem.spanned(problem.sizes.value_size), problem.spanned(dtype=torch.float32)
    state = problem.user_state() / problem.sizes.head_size  # so that the sums have the scale of q
    return problem.tokens(problem.heads), state, *inter, problem.centers(), *problem.gates()


@configs.define(
    "_retention_first_queries", "ends", "FirstQueries", mutates=("numerators", "denominators"),
    reference=_first_formula, example=cases.example_of(_first_inputs),
)  # fmt: skip
def first_queries(
    q: Tensor,
    state: Tensor,
    numerators: Tensor,
    denominators: Tensor,
    centers: Tensor,
    within: Tensor,
    bases: Tensor,
) -> Call[None]:
    """Replaces the first rows of the inter-chunk part."""
    check_contiguous(state)
    spec, blocks = Spec(q.dtype, q.shape[3], state.shape[3] - 1), q.shape[0] * q.shape[1]
    arguments = q, state, numerators, denominators, centers, within, bases
    return Call(None, spec, arguments, lambda tuning, gpu: blocks)


def _last_formula(
    k: Tensor, v: Tensor, state: Tensor, starts: Tensor, within: Tensor, bases: Tensor, first: int
) -> None:
    before = Gates(within, bases).before(k.shape[1])[..., first : k.shape[2] + 1]
    decays = (2 * (before[..., -1:] - before)).exp2().to(state.dtype)
    positions = torch.arange(first - 1, k.shape[2], device=k.device)
    decays = decays.masked_fill(
        positions < starts[..., -1:].where(starts[..., -1:] >= first, -1), 0
    )
    k, v = (x[:, :, first:].to(state.dtype) for x in (k, v))
    state.copy_(states.updated(state, k, states.with_ones(v), decays))


def _last_inputs(problem: cases.Problem) -> tuple[Any, ...]:
    k, v = problem.tokens(problem.key_heads), problem.tokens(problem.key_heads, values=True)
    starts, first = problem.starts(), max(problem.side.length - TOKENS, 0)
    starts[:, 0, -1] = (first + problem.side.length) // 2
    return k, v, problem.user_state(), starts, *problem.gates(), first


@configs.define(
    "_retention_last_keys", "ends", "LastKeys", mutates=("state",), reference=_last_formula,
    example=cases.example_of(_last_inputs),
)  # fmt: skip
def last_keys(
    k: Tensor, v: Tensor, state: Tensor, starts: Tensor, within: Tensor, bases: Tensor, first: int
) -> Call[None]:
    """Adds the keys from `first` on to the state."""

    def grid(tuning: Any, gpu: Target) -> tuple[int, int]:
        return k.shape[0] * k.shape[1], parts_of(state)

    check_contiguous(state)
    spec = Spec(k.dtype, k.shape[3], v.shape[3])
    return Call(None, spec, (k, v, state, starts, within, bases, first), grid)
