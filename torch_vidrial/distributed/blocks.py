"""The ring's work: attention between one piece of the queries and one piece of the keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.ops.attention import reference, remainders
from torch_vidrial.ops.attention.kernels.deltas import Output
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import Params

# Odd, and with no pattern in either word, so that no two blocks' seeds lie close together.
_SEED_STEP = 0x1E3779B97F4A7C15
_SEED_RANGE = 1 << 62


class Block(NamedTuple):
    rows: slice  # of the rank's queries
    keys: slice  # of the keys that visit it
    options: Params

    def params(self, q: Tensor, k: Tensor, v: Tensor, training: bool) -> Params:
        q, k, v = q[:, :, self.rows], k[:, :, self.keys], v[:, :, self.keys]
        return self.options._replace(q=q, k=k, v=v, for_backward=training)


def _visible(rows: int, keys: int, lower: int, upper: int, options: Params) -> Block | None:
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
    ranks: Ranks, owner: int, own_rows: int, own_keys: int, options: Params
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


def attend(p: Params) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exp, and `for_backward` the statistics that `differentiate` takes.

    That also needs the merged output's remainder, so in training a block's output is unrounded.
    """
    if op.unsupported(p):  # the reference keeps a float64 log-sum-exp, which the op would round
        op.on_kernels(p)
        return *reference.unrounded_attention(p), None
    out, lse, *rest = op.dispatch(p._replace(return_lse=True))
    if not p.for_backward:
        return out, lse, None
    statistics, remainder = rest
    return remainders.restored(out, remainder), lse, statistics


def differentiate(
    p: Params, output: Output, statistics: Tensor | None, wanted: Sequence[str]
) -> Mapping[str, Tensor]:
    if statistics is None:
        return reference.gradients(p, output.d_out, output.deltas(), p.k.shape[1])
    results = output.out, None, statistics, output.remainder
    return op.backward(p, results, (output.d_out, output.d_lse), wanted)
