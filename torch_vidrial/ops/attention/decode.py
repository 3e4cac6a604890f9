"""Attention for a few queries: which calls it serves, and their kernel's arguments."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target, headers
from torch_vidrial.ops.attention import (
    cases,
    checks,
    decode_configs,
    forward_configs,
    key_mask,
    pytorch,
    reference,
    sequences,
    variants,
)
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.ops.live_sizes import MOST_BLOCKS
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel

MOST_QUERIES = 16
_SMALLEST_KEY_TILE = 64
_LONGEST_UNSPLIT = 256
# Those that the decode op takes, in its order.
_OPTIONS = (*Options._fields[:8], "q_lengths", "kv_lengths", "page_table")


def if_it_serves(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor] | None:
    """Takes the arguments of the attention op, and gives its result or None."""
    if q.dim() != 4 or q.shape[2] > MOST_QUERIES or decode.device_gap(q.get_device()):
        return None
    options, results = pytorch.options_among(rest)
    sizes = variants.Sizes(*checks.check_tensors(q, k, v, options.page_table))
    checks.check_options(options, q, sizes[:4])
    if results > 2 or not all(sizes) or options.seeds is not None or options.q_offsets is not None:
        return None
    # With nothing to fold or to split, the forward kernel's overlapped steps are the better way.
    if sizes.heads == k.shape[1] and sizes.keys <= _LONGEST_UNSPLIT and not options.ragged:
        return None
    mask = options.mask
    if mask is not None:
        by_head = mask.shape[1] > 1 and mask.stride(1) != 0
        # The keys that a mask cuts off would also hide their bad pages.
        if mask.dtype != torch.bool or by_head or options.page_table is not None:
            return None
    traits = variants.traits_of(options, sizes.batch)
    if variants.gap(q.dtype, *sizes[4:]) or variants.length_gap(sizes, traits):
        return None
    result: list[Tensor] = decode(
        q, k, v, results == 2, *(getattr(options, name) for name in _OPTIONS)
    )
    return result


def _formula(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, *options: Any) -> list[Tensor]:
    out, lse = reference.attention(q, k, v, Options(**dict(zip(_OPTIONS, options, strict=True))))
    return [out, lse.float()] if return_lse else [out]


@kernel(
    "vidrial::_attention_decode",
    header=headers.own_dir() / "vidrial/attention/decode.cuh",
    struct="vidrial::attention::Decode",
    tuning=decode_configs.Tuning,
    valid=decode_configs.valid,
    heuristic=decode_configs.heuristic,
    revision=decode_configs.REVISION,
    reference=_formula,
    repeatable=lambda spec: True,
    scaled_by=("q", "k", "v"),
    example=cases.decode_example,
    cases=cases.DECODE_CASES,
    peers={},  # those of PyTorch cannot read a length on the device
)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    return_lse: bool,
    causal: bool,
    top_left: bool,
    scale: float | None,
    mask: Tensor | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    q_lengths: Tensor | None,
    kv_lengths: Tensor | None,
    page_table: Tensor | None,
) -> Call[list[Tensor]]:
    """The attention op, for the calls that `if_it_serves` has checked."""
    sizes = checks.check_tensors(q, k, v, page_table)
    if not 0 < q.shape[2] <= MOST_QUERIES:
        raise ValueError(f"decode takes from 1 to {MOST_QUERIES} queries, not {q.shape[2]}")
    options = Options(
        causal, top_left, scale, mask, left, right, softcap, sinks,
        q_lengths=q_lengths, kv_lengths=kv_lengths, page_table=page_table,
    )  # fmt: skip
    result = variants.new_results(q, sizes, return_lse)
    # Its sequences are ragged even with no lengths.
    traits = variants.traits_of(options, sizes[0])._replace(ragged_sequences=sizes[0])
    page_rows, key_heads = sequences.page_rows(options, k), k.shape[1]
    call = _without_tensors(q.dtype, sizes, traits, sinks is not None, page_rows, key_heads)

    rows = min(sizes[1] // key_heads * sizes[2], variants.ROWS_PER_WARPGROUP)
    partial = q.new_empty((2 * MOST_BLOCKS, rows, call.spec.value_size + 4), dtype=torch.float32)
    k, v, source = sequences.source_arguments(k, v, page_table)
    packed_mask = []
    if mask is not None:
        packed_mask = key_mask.pack(variants.unexpanded(mask).expand(-1, -1, -1, sizes[3]))
    arguments = (
        *(variants.with_sign_of(scale, q), k, v, *(*result, None)[:2], partial),
        None if sinks is None else sinks.float(),
        *call.arguments,
        *sequences.ragged_arguments(options, q, counters=MOST_BLOCKS),
        *packed_mask,
        *source,
    )
    return Call(result, call.spec, arguments, call.grid, call.sizes)


@functools.lru_cache(maxsize=1024)
def _without_tensors(
    dtype: torch.dtype,
    dims: tuple[int, ...],
    traits: variants.Traits,
    sinks: bool,
    page_rows: int,
    key_heads: int,
) -> Call[None]:
    sizes = variants.Sizes(*dims)
    aligned = sizes.head_size % 8 == 0 and sizes.value_size % 8 == 0
    # Both edges of the band cost it nothing, and so need no kernels of their own.
    own = {"causal": True, "windowed": True, "sinks": sinks, "page_rows": page_rows}
    spec = variants.spec_of(
        forward_configs.Spec, dtype, sizes, traits, aligned_output=aligned, **own
    )
    group = sizes.heads // key_heads
    most_heads = min(group, variants.ROWS_PER_WARPGROUP // sizes.rows)
    cap_scale, _, exponent_scale = variants.scale_arguments(sizes, traits)
    arguments = (
        *(cap_scale, exponent_scale, key_heads, group, -(-group // most_heads), most_heads),
        *variants.band_arguments(sizes, traits),
        *(sizes.batch, sizes.rows, sizes.keys),
    )
    most_tiles = sizes.batch * sizes.heads * -(-sizes.keys // _SMALLEST_KEY_TILE)

    def grid(tuning: Any, gpu: Target) -> int:
        return min(gpu.multiprocessors, MOST_BLOCKS, most_tiles)

    return Call(None, spec, arguments, grid, {"keys": sizes.keys, "heads": sizes.batch * key_heads})
