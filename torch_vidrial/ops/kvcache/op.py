"""torch.ops.vidrial._attention_kvcache: the append, and then attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.attention import params as attention_params
from torch_vidrial.ops.attention import reference as attention_reference
from torch_vidrial.ops.attention.kernels import variants
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.attention.op import op as attention
from torch_vidrial.ops.kvcache import left_padding, params, reference
from torch_vidrial.ops.kvcache.kernels.append import append
from torch_vidrial.ops.kvcache.params import Params
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.replay import Replayed
from torch_vidrial.runtime.roles import Role
from torch_vidrial.runtime.shortcut import unobserved

FORWARD_ONLY = "flash_attn_with_kvcache is forward only: call it under torch.no_grad()"


def _after(appending: Callable[[Params], list[Tensor]], p: Params) -> attention_params.Params:
    if p.k is not None:
        q, lengths = appending(p)
        p = p._replace(q=q, cache_seqlens=lengths)
    call = p.for_attention()
    return call if p.cache_leftpad is None else left_padding.skipped(call, p.cache_leftpad)


def _on_kernels(p: Params) -> tuple[Tensor, ...]:
    return tuple((attention.dispatch if p.may_split else forward)(_after(append, p)))


def _unsupported(p: attention_params.Params) -> str | None:
    """Also what attention's plans would find, by when the append has run."""
    return attention.unsupported(p) or variants.unsupported_reason(p)


def _fake(p: Params) -> tuple[Tensor, ...]:
    q = p.q if p.k is None else p.q.new_empty(p.q.shape)
    return tuple(variants.new_results(p._replace(q=q).for_attention()))


op: Op[Params] = Op(
    "vidrial::_attention_kvcache",
    Params,
    returns=tuple[Tensor, Tensor],  # PyTorch cannot compile an op that mutates and returns a list
    results={"out": Role(), "lse": Role()},
    check=params.check,
    fake=_fake,
    reference=lambda p: attention_reference.results(_after(reference.append, p)),
    kernels=[_on_kernels],
    unsupported=lambda p: _unsupported(p.for_attention()),
    mutates=("k_cache", "v_cache"),
    forward_only=lambda p: FORWARD_ONLY,
    flops=lambda p: attention.flops(p.for_attention()),  # type: ignore[misc]
)


def _to_replay(p: Params) -> Any:
    params.check(p)
    return op.on_kernels(p) and _on_kernels(p)


_replayed = Replayed(_to_replay)


def run(p: Params) -> tuple[Tensor, ...]:
    """The output as (batch, heads, length, head size), and the log-sum-exp.

    It has replays of its own, for the op's would mark the caches as changed with no `k` too.
    """
    eager = not torch.compiler.is_compiling() and unobserved()
    if eager and (results := _replayed.attempt(p, _to_replay)):
        if p.k is not None:
            torch.autograd.graph.increment_version((p.k_cache, p.v_cache))
    elif p.k is None and p.cache_leftpad is None and p.may_split:  # a graph need see no mutation
        params.check(p)
        results = tuple(attention.dispatch(p.for_attention()))
    else:
        results = op.dispatch(p)
    return results
