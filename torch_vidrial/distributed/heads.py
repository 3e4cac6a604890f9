"""The all-to-all: each rank trades its tokens of all heads for all tokens of some heads."""

import math

from torch import Tensor

from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.ops.attention import dropout
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.retention.api import power_retention


def _by_heads(ranks: Ranks, x: Tensor) -> Tensor:
    """From (batch, own tokens, all heads, ...) to (batch, all tokens, own heads, ...)."""
    parts = x.unflatten(2, (ranks.count, -1)).transpose(0, 2)
    return ranks.in_sequence_order(ranks.exchange(parts).flatten(0, 1)).transpose(0, 1)


def _by_tokens(ranks: Ranks, x: Tensor) -> Tensor:
    """The inverse of `_by_heads`."""
    parts = ranks.in_rank_order(x.transpose(0, 1)).unflatten(0, (ranks.count, -1))
    return ranks.exchange(parts).transpose(0, 2).contiguous().flatten(2, 3)


def _own_heads(ranks: Ranks, x: Tensor | None, dim: int) -> Tensor | None:
    return x if x is None or x.shape[dim] == 1 else x.chunk(ranks.count, dim)[ranks.own]


def unsupported_reason(ranks: Ranks, heads: int, name: str) -> str | None:
    return f"{ranks.count} ranks do not divide {heads} {name}" if heads % ranks.count else None


def attention(
    ranks: Ranks, options: Params, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> list[Tensor]:
    copies = math.lcm(k.shape[1], ranks.count) // k.shape[1]
    if copies > 1:
        k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
    q, k, v = (_by_heads(ranks, x.transpose(1, 2)).transpose(1, 2) for x in (q, k, v))
    if (seeds := dropout.seeds_for(q, options.dropout_p)) is not None:
        seeds = dropout.from_head(seeds, ranks.own * q.shape[1])
    mask, sinks = _own_heads(ranks, options.mask, 1), _own_heads(ranks, sinks, 0)
    found = op.dispatch(options._replace(q=q, k=k, v=v, mask=mask, sinks=sinks, seeds=seeds))
    return [_by_tokens(ranks, x.transpose(1, 2)).transpose(1, 2) for x in found]


def retention(
    ranks: Ranks, deg: int, chunk_size: int | None, with_final: bool, q: Tensor, k: Tensor,
    v: Tensor, log_g: Tensor | None, initial_state: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    q, k, v = (_by_heads(ranks, x) for x in (q, k, v))
    log_g = None if log_g is None else _by_heads(ranks, log_g)
    found = power_retention(
        q, k, v, log_g, deg=deg, chunk_size=chunk_size, return_final_state=with_final,
        initial_state=_own_heads(ranks, initial_state, 1),
    )  # fmt: skip
    if not with_final:
        return [_by_tokens(ranks, found)]
    return [_by_tokens(ranks, found[0]), ranks.gather(found[1]).transpose(0, 1).flatten(1, 2)]
