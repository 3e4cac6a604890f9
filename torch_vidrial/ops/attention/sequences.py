"""From lengths, offsets and pages to the arguments of the Sequence and Source policies."""

import math
from typing import Any

from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.attention.options import Options

_LARGEST_KEY_TILE = 128
_LEAST_ROWS_FOR_TICKETS = 50_000  # about three jobs for each block
_MOST_CAUSAL_ROWS_FOR_TICKETS = 4096  # longer ones are 1 to 2% faster when dealt in pairs


def count(options: Options, batch: int) -> int:
    return batch if options.q_offsets is None else options.q_offsets.shape[0] - 1


def page_rows(options: Options, k: Tensor) -> int:
    """The most keys that one TMA box can take from a page, or 0 with no pages."""
    return 0 if options.page_table is None else math.gcd(k.shape[2], _LARGEST_KEY_TILE)


def ragged_arguments(
    options: Options, q: Tensor, by_keys: bool = False, counters: int = 1
) -> tuple[Any, ...]:
    """The parameters of RaggedSequences from `packed` on."""
    packed = options.q_offsets is not None
    if packed:
        sizes = options.q_offsets, options.kv_offsets
    else:
        sizes = options.q_lengths, options.kv_lengths
    rows, cols = reversed(sizes) if by_keys else sizes
    return packed, options.top_left, rows, cols, live_sizes.new_counters(q, counters)


def dense_arguments(q: Tensor, spec: Any, problems: int, rows: int) -> tuple[Tensor | None]:
    """The last parameter of DenseSequences: a counter, if blocks are to draw tickets."""
    hard_to_deal = spec.masked or (spec.causal and rows <= _MOST_CAUSAL_ROWS_FOR_TICKETS)
    draws = hard_to_deal and problems * rows >= _LEAST_ROWS_FOR_TICKETS
    return (live_sizes.new_counters(q, 1) if draws else None,)


def source_arguments(
    k: Tensor, v: Tensor, page_table: Tensor | None
) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    """The keys, the values and the parameters of their Source."""
    if page_table is None:
        return k, v, ()
    pages, _, page_size, _ = k.shape
    if pages == 0:  # TMA needs memory to point at, though every page number is then bad
        k, v = (x.new_empty((1, *x.shape[1:])) for x in (k, v))
    return k, v, (page_table, pages, page_size)
