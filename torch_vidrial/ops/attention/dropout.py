"""Dropout's random numbers, as csrc/vidrial/attention/variants/dropout.cuh draws them."""

import torch
from torch import Tensor

from torch_vidrial.ops.attention import random_seeds

_WORD = (1 << 32) - 1


def check(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {p}")


def seeds_for(q: Tensor, p: float, sequences: int | None = None) -> Tensor | None:
    """Drawn outside the op, so that graphs, checkpoints and compilers see the randomness."""
    if p == 0:
        return None
    check(p)  # before the generator moves on
    return random_seeds.draw(q.shape[0] if sequences is None else sequences, q.device)


def from_head(seeds: Tensor, first: int) -> Tensor:
    """The seeds with which head 0 drops what head `first` does with these."""
    return seeds & ~_WORD | (seeds + first) & _WORD


def threshold(p: float) -> int:
    """A weight stays if its 16 random bits reach this."""
    return min(round(p * 65536), 65535)


def rescale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _philox(first: Tensor, second: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    for step in range(7):
        product = first * 0xD256D193  # may wrap, which keeps its 64 bits
        first = (product >> 32 ^ key + step * 0x9E3779B9 ^ second) & _WORD
        second = product & _WORD
    return first, second


def stays(seeds: Tensor, heads: int, query: Tensor, key: Tensor, p: float) -> Tensor:
    """(batch, heads, queries, keys), from a column of query numbers and a row of key numbers.

    The seeds are one for each sequence, or already four-dimensional, as one for each query.
    """
    seeds = seeds.view(-1, 1, 1, 1) if seeds.dim() == 1 else seeds
    head = torch.arange(heads, device=seeds.device).view(-1, 1, 1)
    first, second = _philox(query & ~8, (key & ~8) + (seeds >> 32), seeds + head)
    word = first.where(query & 8 == 0, second)
    return (word >> 16).where(key & 8 == 0, word & 0xFFFF) >= threshold(p)
