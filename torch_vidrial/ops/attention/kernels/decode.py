"""Attention for a few queries: which calls it serves, and their kernel's arguments."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.kernels import (
    cases,
    configs,
    decode_configs,
    key_mask,
    mods,
    sequences,
    variants,
)
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.live_sizes import multiprocessors

MOST_QUERIES = 16
_SMALLEST_KEY_TILE = 64
_LONGEST_UNSPLIT = 256
_OPTIONS = (
    *("causal", "top_left", "scale", "return_lse", "mask", "left", "right", "softcap", "sinks"),
    *("q_lengths", "kv_lengths", "page_table", "alibi_slopes", "mods"),
)


def if_preferred(p: Params) -> list[Tensor] | None:
    """The op's results, or None if the forward kernel is to give them."""
    sizes, mask = p.sizes, p.mask
    if not p.uses_only(*_OPTIONS) or sizes.rows > MOST_QUERIES or 0 in sizes:
        return None
    # With nothing to fold or to split, the forward kernel's overlapped steps are the better way.
    if not p.ragged and sizes.heads == p.k.shape[1] and sizes.keys <= _LONGEST_UNSPLIT:
        return None
    if mask is not None:
        by_head = mask.shape[1] > 1 and mask.stride(1) != 0
        # The keys that a mask cuts off would also hide their bad pages.
        if mask.dtype != torch.bool or by_head or p.page_table is not None:
            return None
    results: list[Tensor] | None = None if variants.unsupported_reason(p) else decode(p)
    return results


@kernel(
    "_attention_decode",
    "attention/decode/decode.cuh",
    "attention::Decode",
    tuning=decode_configs.Tuning,
    valid=decode_configs.valid,
    heuristic=decode_configs.heuristic,
    revision=decode_configs.REVISION,
    reference=reference.results,
    scaled_by=("q", "k", "v"),
    example=example_of(cases.decode_example),
    cases=cases.DECODE_CASES,
    peers={},  # those of PyTorch cannot read a length on the device
)
def decode(p: Params) -> Call[list[Tensor]]:
    (batch, heads, rows, keys, head_size, value_size), key_heads = p.sizes, p.k.shape[1]
    if not 0 < rows <= MOST_QUERIES:
        raise ValueError(f"decode takes from 1 to {MOST_QUERIES} queries, not {rows}")
    # Both edges of the band cost it nothing, and its sequences are ragged even with no lengths.
    spec = variants.spec_of(
        configs.ForwardSpec, p, aligned_output=head_size % 8 == 0 and value_size % 8 == 0,
        causal=True, windowed=True, ragged=True, sinks=p.sinks is not None,
        page_rows=sequences.page_rows(p),
    )  # fmt: skip
    results, group, tile = variants.new_results(p), heads // key_heads, variants.ROWS_PER_WARPGROUP
    most_heads, packed_mask = torch.sym_min(group, tile // rows), []
    blocks = multiprocessors(p.q)
    partial_shape = 2 * blocks, torch.sym_min(group * rows, tile), spec.value_size + 4
    if p.mask is not None:
        decode.start_compiling(spec, p.q.get_device(), p)
        packed_mask = key_mask.pack(variants.unexpanded(p.mask).expand(-1, -1, -1, keys))
    elif p.mods is not None and p.mods.kinds is not None:
        decode.start_compiling(spec, p.q.get_device(), p)
        kinds = p.mods.kinds
        packed_mask = [key_mask.list_tiles(kinds), kinds, *mods.mask_arguments(p.mods)]
    k, v, source = sequences.source_arguments(p)
    *score_mods, _, exponent_scale = variants.score_arguments(p)
    arguments = (
        *(variants.signed_queries(p), k, v, *(*results, None)[:2]),
        p.q.new_empty(partial_shape, dtype=torch.float32),
        None if p.sinks is None else p.sinks.float(),
        *(*score_mods, exponent_scale),
        *(key_heads, group, -(-group // most_heads), most_heads),
        *(*variants.band_arguments(p, ragged=True)[:2], batch, rows, keys),
        *sequences.ragged_arguments(p, counters=blocks),
        *packed_mask,
        *source,
    )

    def grid(tuning: Any, gpu: Target) -> int:
        most_tiles = batch * heads * -(-keys // _SMALLEST_KEY_TILE)
        return torch.sym_min(blocks, most_tiles)

    return Call(results, spec, arguments, grid, {"keys": keys, "heads": batch * key_heads})
