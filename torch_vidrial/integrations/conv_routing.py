"""Sends each call of `F.conv1d`, `F.conv2d` or `F.conv3d` to our kernels, or back to PyTorch."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.integrations import routing, state
from torch_vidrial.integrations.stand_in import StandIn
from torch_vidrial.ops.conv import api, op, standings
from torch_vidrial.ops.conv.params import Params
from torch_vidrial.runtime import fallback, reporting


def _is_ordinary(x: Any) -> bool:
    """PyTorch takes more: complex numbers, other layouts, and no channels."""
    dense = isinstance(x, Tensor) and not x.is_nested and x.layout == torch.strided
    return dense and x.is_floating_point() and x.numel() > 0


def _taken(
    dims: int, input: Any = None, weight: Any = None, bias: Any = None, *rest: Any, **named: Any
) -> Params | str:
    """The call in our op's form, or why it stays with PyTorch. Only a report needs the words."""
    tensors = input, weight, bias
    if routing.calls_taken(*tensors, kind=state.CONV) == state.NONE:
        return routing.why_not_taken(*tensors, kind=state.CONV) if reporting.sessions else ""
    if not (_is_ordinary(input) and _is_ordinary(weight)):
        return "its tensors are empty, or not dense tensors of real numbers"
    chooses = jit.on_gpu(input) and not standings.is_strict()
    if chooses and (reason := standings.unsupported(input)):
        fallback.warn(op.conv.name, reason)  # the op's own fallback would take longer
        return reason
    if chooses and weight.dim() == dims + 2 and (reason := standings.too_small(input, weight)):
        return reason
    p = api.params_of(dims, *tensors, *rest, **named)
    return (chooses and standings.unmeasured(p)) or p


def _routed(dims: int) -> StandIn:
    name = f"conv{dims}d"
    original = getattr(torch, name)

    def run(*args: Any, **kwargs: Any) -> Any:
        p = _taken(dims, *args, **kwargs)
        if isinstance(p, str):
            return routing.leave(original, name, p, args, kwargs)
        out = op.conv.dispatch(op.conv.autocast(p))
        return out if p.input is (args[0] if args else kwargs["input"]) else out.squeeze(0)

    return StandIn(original, run)


STAND_INS = [_routed(dims) for dims in (1, 2, 3)]
