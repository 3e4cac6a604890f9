"""A checked call, and the strategies that could run it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torch_vidrial.distributed import heads, ring, states
from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.ops.attention import dropout, params
from torch_vidrial.ops.attention.api import mask_for_op, window_sides
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.retention import op as retention_op
from torch_vidrial.ops.retention.params import Params as RetentionParams
from torch_vidrial.runtime.shortcut import needs_gradients


class Strategy(NamedTuple):
    run: Callable[..., list[Tensor]]  # on the problem's tensors
    unsupported: str | None = None  # why it cannot


@dataclass(frozen=True)
class Problem:
    name: str
    tensors: dict[str, Tensor | None]  # those that may have gradients
    options: dict[str, Any]
    lengths: dict[str, int]  # on this rank
    strategies: dict[str, Strategy]  # the default is the first that can run
    spec: dict[str, Any]  # these two are the key of a tuning record
    sizes: dict[str, int]

    @property
    def trains(self) -> bool:
        return needs_gradients(list(self.tensors.values()))

    def valid(self) -> list[str]:
        found = [name for name, strategy in self.strategies.items() if not strategy.unsupported]
        if not found:
            reasons = "; ".join(f"{name}: {x.unsupported}" for name, x in self.strategies.items())
            raise ValueError(f"no strategy can run this call ({reasons})")
        return found

    def check_strategy(self, name: str) -> None:
        if name not in self.strategies:
            raise ValueError(f"strategy must be one of {sorted(self.strategies)}, not {name!r}")
        if reason := self.strategies[name].unsupported:
            raise ValueError(f"the strategy {name!r} cannot run this call: {reason}")


def attention(
    ranks: Ranks, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False,
    window: tuple[int | None, int | None] | None = None, mask: Tensor | None = None,
    scale: float | None = None, softcap: float | None = None, sinks: Tensor | None = None,
    dropout_p: float = 0.0, return_lse: bool = False,
) -> Problem:  # fmt: skip
    left, right = window_sides(window)
    p = params.Params(
        q, k, v, bool(causal), False, scale, bool(return_lse), None, left, right, softcap, sinks
    )
    params.check(p := op.autocast(p))
    dropout.check(dropout_p)
    q, k, v, (batch, query_heads, rows, keys, head_size, value_size) = p.q, p.k, p.v, p.sizes
    whole, key_heads = (batch, query_heads, rows * ranks.count, keys * ranks.count), k.shape[1]
    if mask is not None:
        if isinstance(mask, Tensor) and mask.is_floating_point():
            raise TypeError(f"over a split sequence, mask must be bool, not {mask.dtype}")
        params.check_mask("mask", mask := mask_for_op(mask, q), q, whole)
    # The strategies get the tensors as arguments, for a sweep runs them on copies.
    tensors = dict(q=q, k=k, v=v, sinks=sinks)
    absent: dict[str, Any] = dict.fromkeys(tensors)
    options = p._replace(mask=mask, dropout_p=float(dropout_p), **absent)

    bound = ranks, options
    strategies = {
        "all_to_all": Strategy(
            functools.partial(heads.attention, *bound),
            heads.unsupported_reason(ranks, query_heads, "heads"),
        ),
        "ring": Strategy(functools.partial(ring.attention, *bound)),
    }
    if key_heads % ranks.count:  # the all-to-all would have to copy them
        strategies = dict(reversed(strategies.items()))
    spec = dict(
        dtype=q.dtype, heads=query_heads, key_heads=key_heads, head_size=head_size,
        value_size=value_size, causal=options.reach is not None, masked=mask is not None,
        softcap=softcap is not None, dropout=dropout_p > 0,
    )  # fmt: skip
    sizes = dict(batch=batch, queries=whole[2], keys=whole[3])
    return Problem(
        "attention",
        tensors,
        {name: x for name, x in options._asdict().items() if name not in tensors},
        {"q": rows, "k": keys},
        strategies,
        spec,
        sizes if left is None else sizes | {"window": left},
    )


def retention(
    ranks: Ranks, q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None = None, *, deg: int = 2,
    chunk_size: int | None = None, initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Problem:  # fmt: skip
    form = deg, chunk_size, bool(return_final_state)
    p = retention_op.op.autocast(RetentionParams(q, k, v, log_g, initial_state, *form))
    retention_op.op.check(p)
    q, k, v = p.q, p.k, p.v
    tensors = dict(q=q, k=k, v=v, log_g=log_g, initial_state=initial_state)
    (batch, length, query_heads, head_size), (key_heads, value_size) = q.shape, v.shape[2:]
    strategies = {
        "state": Strategy(
            functools.partial(states.retention, ranks, *form), states.unsupported_reason(deg)
        ),
        "all_to_all": Strategy(
            functools.partial(heads.retention, ranks, *form),
            heads.unsupported_reason(ranks, key_heads, "key heads"),
        ),
    }
    spec = dict(
        dtype=q.dtype, heads=query_heads, key_heads=key_heads, head_size=head_size,
        value_size=value_size, deg=deg, chunk_size=chunk_size or 0, final_state=form[2],
    )  # fmt: skip
    options = dict(zip(("deg", "chunk_size", "return_final_state"), form, strict=True))
    sizes = dict(batch=batch, length=length * ranks.count)
    return Problem("power_retention", tensors, options, {"q": length}, strategies, spec, sizes)
