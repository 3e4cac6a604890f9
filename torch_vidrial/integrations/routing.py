"""Sends each call of SDPA or of multi-head attention to our kernels, or back to PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import dropout_history, interceptors, stand_in, standings, state
from torch_vidrial.jit import on_gpu
from torch_vidrial.ops.attention.sdpa import scaled_dot_product_attention
from torch_vidrial.runtime import reporting

_multi_head_attention = F.multi_head_attention_forward


def calls_taken(first: Any, *others: Any, kind: str = state.SDPA) -> int:
    """`state.taken()`, if the first argument is on a GPU and none is of an unknown subclass."""
    if not isinstance(first, Tensor) or interceptors.subclasses((first, *others)):
        return state.NONE
    return state.taken(kind) if on_gpu(first) else state.NONE


def why_not_taken(query: Any, *others: Any, kind: str = state.SDPA) -> str:
    if found := interceptors.subclasses((query, *others)):
        return f"it has a tensor subclass, {type(found[0]).__name__}"
    if not isinstance(query, Tensor) or not on_gpu(query):
        return reporting.NO_GPU
    return state.why_not_taken(kind)


def precision_of(calls: int) -> str | None:
    return "fp8" if calls == state.ALL_IN_FP8 else None


def _taken(
    query: Any = None, key: Any = None, value: Any = None, attn_mask: Any = None,
    dropout_p: Any = 0.0, *rest: Any, **named: Any,
) -> int | str:  # fmt: skip
    """`state.taken()`, or why the call stays with PyTorch. Only a report needs the words."""
    calls = calls_taken(query, key, value, attn_mask)
    if not isinstance(query, Tensor) or dropout_p == 0:
        ours = calls != state.NONE
    elif torch.compiler.is_compiling() or not on_gpu(query):
        ours = calls >= state.ALL
    else:
        ours = dropout_history.is_ours(calls, query.device)
    if ours:
        if not all(isinstance(x, Tensor) and x.dim() > 1 for x in (query, key, value)):
            return calls  # our function names the fault
        return (
            standings.reason_to_leave(query, key, value, attn_mask is not None, dropout_p) or calls
        )
    if calls != state.NONE:
        return "it has dropout, in what may be another library's checkpoint"
    return why_not_taken(query, key, value, attn_mask) if reporting.sessions else ""


def _sdpa(*args: Any, **kwargs: Any) -> Any:
    taken = _taken(*args, **kwargs)
    if isinstance(taken, str):
        return leave(_torch_compat.sdpa, "scaled_dot_product_attention", taken, args, kwargs)
    return scaled_dot_product_attention(*args, **kwargs, precision=precision_of(taken))


def leave(original: Any, name: str, reason: str, args: Any, kwargs: Any) -> Any:
    """Calls PyTorch's function of that name, as if there were no patch."""
    if reporting.sessions:
        reporting.note(name, reason)
    handlers = interceptors.handlers((*args, *kwargs.values()))
    if torch.compiler.is_dynamo_compiling():
        return (
            _traced_without_patch(original, name, args, kwargs)
            if handlers
            else original(*args, **kwargs)
        )
    if name not in vars(type(F)) and type(getattr(F, name)) is stand_in.StandIn:
        setattr(F, name, original)  # a patch that outlived ours put us back
    stand_in.withdraw_from(handlers)
    outer, stand_in.this_thread.hidden = stand_in.this_thread.hidden, True
    try:
        return original(*args, **kwargs)
    finally:
        stand_in.this_thread.hidden = outer


def _traced_without_patch(original: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Dynamo only notes the assignments, so other threads do not see them."""
    bound = getattr(F, name)
    setattr(F, name, original)
    try:
        return original(*args, **kwargs)
    finally:
        setattr(F, name, bound)


def pinned_multi_head_attention(calls: int, *args: Any, **kwargs: Any) -> Any:
    """Dynamo records multi-head attention as one node, and never sees which SDPA it calls.

    So the node says which, and no guard or cache takes one graph for the other.
    """
    with state.pinned(calls):
        return _multi_head_attention(*args, **kwargs)


def _traced_or_plain_multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        query, arguments = args[0] if args else kwargs["query"], (*args, *kwargs.values())
        if on_gpu(query) and not interceptors.handlers(arguments):
            return pinned_multi_head_attention(calls_taken(query), *args, **kwargs)
    return _multi_head_attention(*args, **kwargs)


routed_sdpa = stand_in.StandIn(_torch_compat.sdpa, _sdpa)
routed_multi_head_attention = stand_in.StandIn(
    _multi_head_attention, _traced_or_plain_multi_head_attention
)
