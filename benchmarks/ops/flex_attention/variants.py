"""The score and mask functions that are raced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Mod = Callable[..., Any]
_DOCUMENT, _PREFIX, _WINDOW, _DILATION, _CAP = 1100, 1500, 2048, 2, 30.0
_GRID_WIDTH, _REACH = 128, (6, 24)  # a neighbourhood of 13 x 49


class Variant(NamedTuple):
    score_mod: Mod | None
    mask_mod: Mod
    learned: tuple[Tensor, ...] = ()


def causal(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return q >= kv


def variants(heads: int, length: int, device: str) -> dict[str, Variant]:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    table = torch.randn(heads, 2 * length, device=device, requires_grad=True)
    ids = torch.arange(length, device=device) // _DOCUMENT

    def alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + slopes[h] * (kv - q)

    def relative(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + table[h, q - kv + length]

    def softcap(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return _CAP * torch.tanh(score / _CAP)

    def prefix(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv < _PREFIX) | (q >= kv)

    def documents(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (ids[q] == ids[kv]) & (q >= kv)

    def dilated(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (q >= kv) & (q - kv < _WINDOW) & ((q - kv) % _DILATION == 0)

    def neighbourhood(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        down, across = q // _GRID_WIDTH - kv // _GRID_WIDTH, q % _GRID_WIDTH - kv % _GRID_WIDTH
        return (down.abs() <= _REACH[0]) & (across.abs() <= _REACH[1])

    def both(score: Tensor, *at: Tensor) -> Tensor:
        return alibi(softcap(score, *at), *at)

    return {
        "ALiBi": Variant(alibi, causal),
        "learned relative bias": Variant(relative, causal, (table,)),
        "softcap": Variant(softcap, causal),
        "prefix-LM": Variant(None, prefix),
        "documents": Variant(None, documents),
        "dilated window": Variant(None, dilated),
        "neighbourhood": Variant(None, neighbourhood),
        "documents, softcap, ALiBi": Variant(both, documents),
        "causal": Variant(None, causal),
    }


NAMES = tuple(variants(1, 1, "cpu"))
