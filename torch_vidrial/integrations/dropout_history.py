"""Gives a dropout call that is made again, from a restored generator, to whoever had it first.

`state.taken()` suits the usual checkpoint, whose two runs are in an autograd.Function's forward and
in a backward. This is for those that make just one of their runs in such a place.
"""

import collections
from collections.abc import Hashable

import torch

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import state

_MOST_KEPT = 1 << 14
_first_runs: collections.OrderedDict[Hashable, int] = collections.OrderedDict()


def _generator_position(device: torch.device) -> Hashable | None:
    if device.type != "cuda":
        return hash(bytes(torch.get_rng_state().tolist()))
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return None  # the tensors are fake, or the offset cannot be read
    generator = torch.cuda.default_generators[device.index]
    return device.index, generator.initial_seed(), generator.get_offset()


def is_ours(calls: int, device: torch.device) -> bool:
    """For an eager call with dropout, of which `state.taken()` says `calls`."""
    position = _generator_position(device) if state.patches[state.SDPA] else None
    if position is None:
        return calls >= state.ALL
    first = _first_runs.get(position, state.NONE)
    if _torch_compat.graph_task_id() != -1:
        return calls >= state.ALL or (calls == state.WITHOUT_DROPOUT and first >= state.ALL)
    if first == state.WITHOUT_DROPOUT and torch.is_grad_enabled() and not state.in_checkpoint():
        return False
    _first_runs.pop(position, None)
    _first_runs[position] = calls
    if len(_first_runs) > _MOST_KEPT:
        _first_runs.popitem(last=False)
    return calls >= state.ALL


def forget() -> None:
    """Calls made without the patch go unseen, and may pass the same positions."""
    _first_runs.clear()
