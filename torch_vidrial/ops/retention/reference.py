"""Power Retention in plain PyTorch, a chunk at a time. At degree 2 it is linear in the length."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.built_in import without_autocast
from torch_vidrial.ops.retention import documents, states
from torch_vidrial.ops.retention.params import Params, StepParams
from torch_vidrial.runtime.autograd import with_torch_func

_CHUNK = 256


def _gate_sums(gates: Tensor, rows: int) -> Tensor:
    """For the last `rows` tokens i, the sums of gates j to i; 0 where j is i + 1 or more.

    As differences of one running sum they would be NaN after a gate of -inf.
    """
    length = gates.shape[-1]
    seen = torch.ones(rows, length + 1, dtype=torch.bool, device=gates.device).tril(length - rows)
    terms = torch.nn.functional.pad(gates, (0, 1))[..., None, :].where(seen, 0)
    return terms.flip(-1).cumsum(-1).flip(-1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sums: Tensor, state: Tensor | None, deg: int
) -> Tensor:
    """The queries are the last tokens of the keys, and `state` holds all that came before those."""
    roots = states.decayed(q @ k.mT, (sums[..., 1:] / deg).exp()).tril(k.shape[-2] - q.shape[-2])
    # Any factor of a whole row cancels. This one keeps the powers in range.
    largest = roots.detach().abs().amax(-1, keepdim=True)
    if state is None:
        totals = (roots / largest.where(largest > 0, 1)) ** deg @ v
    else:
        totals = roots**2 @ v + states.decayed(states.read(q, state), sums[..., :1].exp())
    empty = totals[..., -1:] <= 0
    return (totals[..., :-1] / totals[..., -1:].masked_fill(empty, 1)).masked_fill(empty, 0)


def retention(
    q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None, state: Tensor | None, deg: int
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and, at degree 2, the final state."""
    (batch, length, key_heads, size), dtype = k.shape, q.dtype
    wide = states.dtype_for(dtype)
    if state is None and deg == 2:
        state = q.new_zeros(states.shape(batch, key_heads, size, v.shape[3]), dtype=wide)
    if length == 0 or key_heads == 0:
        # Through the inputs, so that it has gradients.
        nothing = q.sum(3, keepdim=True) + (k.sum() + v.sum(2, keepdim=True))
        return nothing if log_g is None else nothing + log_g.sum().to(dtype), state

    if log_g is None:
        return _by_chunks(q, k, v, k.new_zeros(k.shape[:3]), state, deg)
    rows, heads = documents.invalid_results(q, k, v, log_g, state, deg)
    q, k, v = map(documents.zeroed, (q, k, v))
    state = None if state is None else documents.zeroed(state)
    out, state = _by_chunks(q, k, v, log_g.where(log_g < math.inf, 0), state, deg)
    return out.masked_fill(rows, math.nan), None if state is None else state.masked_fill(
        heads, math.nan
    )


def step(p: StepParams) -> Tensor:
    out, final = retention(p.q, p.k, p.v, p.log_g, p.state, 2)
    assert final is not None
    p.state.copy_(final)
    return out


def gradients(
    p: Params, d_out: Tensor, d_final: Tensor | None, wanted: Sequence[str]
) -> dict[str, Tensor]:
    """It depends on the forward's inputs and not its results, so it can be differentiated."""
    cotangents = (d_out,) if d_final is None else (d_out, d_final)

    def retain(*leaves: Any) -> tuple[Any, ...]:
        own = p._replace(**dict(zip(wanted, leaves, strict=True)))
        return retention(own.q, own.k, own.v, own.log_g, own.initial_state, p.deg)[
            : len(cotangents)
        ]

    with with_torch_func():
        results, pull_back = torch.func.vjp(retain, *(getattr(p, name) for name in wanted))[:2]
        if p.log_g is None or p.log_g.numel() == 0:
            return dict(zip(wanted, pull_back(cotangents), strict=True))
        found = zip(wanted, pull_back(tuple(map(documents.zeroed, cotangents))), strict=True)
        factors = documents.gradient_factors(p.log_g, p.deg, results, cotangents)
        return {name: x * factors[name].to(x.dtype) for name, x in found}


def _by_chunks(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, state: Tensor | None, deg: int
) -> tuple[Tensor, Tensor | None]:
    key_heads, dtype, wide = k.shape[2], q.dtype, states.dtype_for(q.dtype)

    def by_head(x: Tensor) -> Tensor:
        return x.to(wide).unflatten(2, (key_heads, -1)).movedim(1, 3)

    q, k, v, gates = map(by_head, (q, k, states.with_ones(v), gates))
    state, outputs = None if state is None else state[:, :, None], []
    with without_autocast(q.device):
        chunks = zip(*(x.split(_CHUNK, 3) for x in (q, k, v, gates)), strict=True)
        for index, (queries, *keys) in enumerate(chunks):
            if state is None:
                keys = [x[:, :, :, : (index + 1) * _CHUNK] for x in (k, v, gates)]
            sums = _gate_sums(keys[2], queries.shape[3])
            outputs.append(_attend(queries, keys[0], keys[1], sums, state, deg))
            if state is not None:
                state = states.updated(state, keys[0], keys[1], sums[..., -1, :].exp())
    out = torch.cat(outputs, 3).movedim(3, 1).flatten(2, 3).to(dtype)
    return out, None if state is None else state[:, :, 0]
