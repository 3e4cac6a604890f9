"""The ring's work: attention between one piece of the queries and one piece of the keys."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.ops.attention import gradients, pytorch, reference, remainders, variants
from torch_vidrial.ops.attention.deltas import deltas_of
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.ops.attention.options import Options

# Odd, and with no pattern in either word, so that no two blocks' seeds lie close together.
_SEED_STEP = 0x1E3779B97F4A7C15
_SEED_RANGE = 1 << 62


class Block(NamedTuple):
    rows: slice  # of the rank's queries
    keys: slice  # of the keys that visit it
    options: Options


def _visible(rows: int, keys: int, lower: int, upper: int, options: Options) -> Block | None:
    """Where query i sees keys i + lower to i + upper, cut down so that the op can express it."""
    first_row, first_key = max(-upper, 0), max(lower, 0)
    last_row, last_key = min(rows, keys - lower), min(keys, rows + upper)
    if first_row >= last_row or first_key >= last_key:
        return None
    left, right = first_key - first_row - lower, upper + first_row - first_key
    band = options._replace(
        causal=False,
        top_left=True,
        left=left if left < last_row - first_row - 1 else None,
        right=right if right < last_key - first_key - 1 else None,
    )
    return Block(slice(first_row, last_row), slice(first_key, last_key), band)


def _moved(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)


def between(
    ranks: Ranks, owner: int, own_rows: int, own_keys: int, options: Options
) -> Iterator[Block]:
    """The blocks of this rank's queries and `owner`'s keys in which anything is visible."""
    all_rows, all_keys = own_rows * ranks.count, own_keys * ranks.count
    left, right = (all_rows + all_keys if x is None else x for x in (options.left, options.reach))
    query_pieces, key_pieces = ranks.pieces_of(ranks.own), ranks.pieces_of(owner)
    if options.left is None and options.reach is None and options.mask is None:
        query_pieces, key_pieces = (ranks.own,), (owner,)  # their places do not matter
    rows, keys = own_rows // len(query_pieces), own_keys // len(key_pieces)
    for i, query_piece in enumerate(query_pieces):
        for j, key_piece in enumerate(key_pieces):
            position = query_piece * rows + all_keys - all_rows - key_piece * keys
            block = _visible(rows, keys, position - left, position + right, options)
            if block is None:
                continue
            mask, seeds = options.mask, options.seeds
            if mask is not None:
                mask = mask.expand(-1, -1, all_rows, all_keys)
                mask = mask[:, :, _moved(block.rows, query_piece * rows)]
                mask = mask[..., _moved(block.keys, key_piece * keys)]
            if seeds is not None:
                number = query_piece * ranks.count * ranks.pieces + key_piece
                seeds = (seeds + number * _SEED_STEP % _SEED_RANGE) % _SEED_RANGE
            own = block.options._replace(mask=mask, seeds=seeds)
            yield Block(_moved(block.rows, i * rows), _moved(block.keys, j * keys), own)


def _on_op(q: Tensor, v: Tensor) -> bool:
    """Otherwise the formula runs, and keeps a float64 log-sum-exp that the op would round."""
    other_gpu = forward.device_gap(q.get_device()) if jit.on_gpu(q) else None
    if reason := other_gpu or variants.gap(q.dtype, q.shape[3], v.shape[3]):
        pytorch.announce(q, reason)
    return not reason


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, training: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exp, and in training the statistics that `differentiate` takes.

    That also needs the merged output's remainder, so in training a block's output is unrounded.
    """
    if not _on_op(q, v):
        return *reference.unrounded_attention(q, k, v, options), None
    out, lse, *rest = forward(q, k, v, *options[:3], True, *options[3:], training)
    if not training:
        return out, lse, None
    statistics, remainder = rest
    return remainders.restored(out, remainder), lse, statistics


def differentiate(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor | None, remainder: Tensor,
    d_out: Tensor, d_lse: Tensor | None, wanted: str, options: Options,
) -> dict[str, Tensor]:  # fmt: skip
    if statistics is None:
        found = deltas_of(out, remainder, torch.finfo(out.dtype).eps, d_out, d_lse)
        return reference.gradients(q, k, v, d_out, found, options, k.shape[1])
    inputs = q, k, v, out, None, statistics, remainder, d_out, d_lse, wanted, *options
    return dict(zip(wanted, gradients.op(*inputs), strict=True))
