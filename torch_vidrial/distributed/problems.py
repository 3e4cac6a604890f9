"""A checked call, and the strategies that could run it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.distributed import heads, ring, states
from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.ops import autocast
from torch_vidrial.ops.attention import checks, op_inputs
from torch_vidrial.ops.attention.api import window_sides
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.ops.retention import checks as retention_checks
from torch_vidrial.tuning.shortcut import needs_gradients


class Strategy(NamedTuple):
    run: Callable[..., list[Tensor]]  # on the problem's tensors
    gap: str | None = None  # why it cannot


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
        found = [name for name, strategy in self.strategies.items() if not strategy.gap]
        if not found:
            reasons = "; ".join(f"{name}: {x.gap}" for name, x in self.strategies.items())
            raise ValueError(f"no strategy can run this call ({reasons})")
        return found

    def check_strategy(self, name: str) -> None:
        if name not in self.strategies:
            raise ValueError(f"strategy must be one of {sorted(self.strategies)}, not {name!r}")
        if gap := self.strategies[name].gap:
            raise ValueError(f"the strategy {name!r} cannot run this call: {gap}")


def attention(
    ranks: Ranks, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False,
    window: tuple[int | None, int | None] | None = None, mask: Tensor | None = None,
    scale: float | None = None, softcap: float | None = None, sinks: Tensor | None = None,
    dropout_p: float = 0.0, return_lse: bool = False,
) -> Problem:  # fmt: skip
    q, k, v = autocast.as_autocast_would(q, k, v)
    batch, query_heads, rows, keys, head_size, value_size = checks.check_tensors(q, k, v)
    if mask is not None:
        checks.check_mask_type("mask", mask, q)
        if mask.dtype != torch.bool:
            raise TypeError(f"over a split sequence, mask must be bool, not {mask.dtype}")
        mask = op_inputs.with_rank(mask, 4)
    left, right = window_sides(window)
    options = Options(bool(causal), False, scale, mask, left, right, softcap)
    whole = batch, query_heads, rows * ranks.count, keys * ranks.count
    checks.check_options(options._replace(sinks=sinks), q, whole)
    checks.check_dropout(dropout_p)
    options, key_heads = options._replace(dropout_p=float(dropout_p)), k.shape[1]

    bound = ranks, options, bool(return_lse)
    strategies = {
        "all_to_all": Strategy(
            functools.partial(heads.attention, *bound), heads.gap(ranks, query_heads, "heads")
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
        dict(q=q, k=k, v=v, sinks=sinks),
        options._asdict() | {"return_lse": bool(return_lse)},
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
    q, k, v = autocast.as_autocast_would(q, k, v)
    tensors = dict(q=q, k=k, v=v, log_g=log_g, initial_state=initial_state)
    form = deg, chunk_size, bool(return_final_state)
    retention_checks.check_call(q, k, v, log_g, initial_state, *form)
    (batch, length, query_heads, head_size), (key_heads, value_size) = q.shape, v.shape[2:]
    strategies = {
        "state": Strategy(functools.partial(states.retention, ranks, *form), states.gap(deg)),
        "all_to_all": Strategy(
            functools.partial(heads.retention, ranks, *form),
            heads.gap(ranks, key_heads, "key heads"),
        ),
    }
    spec = dict(
        dtype=q.dtype, heads=query_heads, key_heads=key_heads, head_size=head_size,
        value_size=value_size, deg=deg, chunk_size=chunk_size or 0, final_state=form[2],
    )  # fmt: skip
    options = dict(zip(("deg", "chunk_size", "return_final_state"), form, strict=True))
    sizes = dict(batch=batch, length=length * ranks.count)
    return Problem("power_retention", tensors, options, {"q": length}, strategies, spec, sizes)
