"""From lengths, offsets and pages to the arguments of the Sequence and Source policies."""

import math
from typing import Any

from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.attention.kernels import split_d
from torch_vidrial.ops.attention.kernels.variants import Spec
from torch_vidrial.ops.attention.params import Params

_LARGEST_KEY_TILE = 128
_LEAST_DYNAMIC_ROWS = 50_000  # about three tiles for each block
_MOST_DYNAMIC_CAUSAL_ROWS = 4096  # longer ones are 1 to 2% faster in static pairs


def page_rows(p: Params) -> int:
    """The most keys that one TMA box can take from a page, or 0 with no pages."""
    if p.page_table is None:
        return 0
    rows = math.gcd(p.k.shape[2], _LARGEST_KEY_TILE)
    # A box may run past the end of a sequence's only page.
    return _LARGEST_KEY_TILE if rows < 16 and p.page_table.shape[1] == 1 else rows


def source_fields(p: Params) -> dict[str, Any]:
    """Those of ForwardSpec."""
    return {"page_rows": page_rows(p), "fp8_cache": p.k_scale is not None}


def ragged_arguments(p: Params, by_keys: bool = False, counters: int = 1) -> tuple[Any, ...]:
    """The parameters of RaggedSequences from `packed` on."""
    packed = p.q_offsets is not None
    sizes = (p.q_offsets, p.kv_offsets) if packed else (p.q_lengths, p.kv_lengths)
    rows, cols = reversed(sizes) if by_keys else sizes
    return packed, p.top_left, rows, cols, live_sizes.new_counters(p.q, counters)


def arguments(
    p: Params, spec: Spec, problems: int, rows: int, by_keys: bool = False
) -> tuple[Any, ...]:
    """Those, or the last of DenseSequences: a counter, if the tile scheduler is to be dynamic."""
    counters = split_d.MOST_SLICES if spec.split_d else 1
    if p.ragged:
        return ragged_arguments(p, by_keys, counters)
    hides = p.masked or p.documents is not None
    uneven = hides or (p.reach is not None and rows <= _MOST_DYNAMIC_CAUSAL_ROWS)
    dynamic = getattr(spec, "fused", False) or (uneven and problems * rows >= _LEAST_DYNAMIC_ROWS)
    return (live_sizes.new_counters(p.q, counters) if dynamic else None,)


def source_arguments(p: Params) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    """The keys, the values and the parameters of their Source."""
    k, v, (pages, _, page_size, _) = p.k, p.v, p.k.shape
    scales = () if p.k_scale is None else (p.k_scale, p.v_scale, p.q.shape[1] // k.shape[1])
    if p.page_table is None:
        return k, v, scales
    if pages == 0:  # TMA needs memory to point at, though every page number is then bad
        k, v = (x.new_empty((1, *x.shape[1:])) for x in (k, v))
    return k, v, (p.page_table, pages, page_size, *scales)
