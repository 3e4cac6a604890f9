"""Attention for a few queries: which calls it serves, and their kernel's arguments."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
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
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.live_sizes import multiprocessors

MOST_QUERIES = 16
_SMALLEST_KEY_TILE = 64
_LONGEST_UNSPLIT = 256
_MOST_FOLDS_TOGETHER = 8
_OPTIONS = (
    *("causal", "top_left", "scale", "return_lse", "mask", "left", "right", "softcap", "sinks"),
    *("q_lengths", "kv_lengths", "page_table", "alibi_slopes", "mods"),
    *("precision", "k_scale", "v_scale"),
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
    if variants.unsupported_reason(p):
        return None
    latent = _values_are_in_keys(p)
    if not decode.definition.has_config(_spec_of(p, latent), jit.target_of(p.q.get_device())):
        return None
    results: list[Tensor] = decode(p, latent)
    return results


def _values_are_in_keys(p: Params) -> bool:
    """Whether v is `k[..., :n]`. In a trace, each of these comparisons becomes a guard."""
    if p.v.data_ptr() != p.k.data_ptr() or p.v.shape[3] > p.k.shape[3]:
        return False
    dims = zip(p.v.shape, p.v.stride(), p.k.stride(), strict=True)
    return all(own == other or size == 1 for size, own, other in dims)


def _spec_of(p: Params, latent: bool) -> decode_configs.Spec:
    spec = variants.spec_of(
        configs.ForwardSpec, p, aligned_output=p.q.shape[3] % 8 == 0 and p.v.shape[3] % 8 == 0,
        sinks=p.sinks is not None, **sequences.source_fields(p),
    )  # fmt: skip
    return decode_configs.spec_like(spec, latent, p.q.shape[1] // p.k.shape[1] * p.q.shape[2])


def _folds_together(folds: int, blocks: int) -> int:
    """How many blocks read the same keys at the same time: see decode/tasks.cuh."""
    return next(n for n in range(min(_MOST_FOLDS_TOGETHER, blocks), 0, -1) if folds % n == 0)


@functools.wraps(cases.decode_example)
def _example(device: str, **case: Any) -> tuple[Params, bool]:
    return cases.decode_example(device, **case), case.get("latent", False)


@kernel(
    "_attention_decode",
    "attention/decode/decode.cuh",
    "attention::Decode",
    tuning=decode_configs.Tuning,
    valid=decode_configs.valid,
    heuristic=decode_configs.heuristic,
    revision=decode_configs.REVISION,
    reference=lambda p, latent: reference.results(p),
    scaled_by=("q", "k", "v"),
    example=_example,
    cases=cases.DECODE_CASES,
    peers={},  # those of PyTorch cannot read a length on the device
)
def decode(p: Params, latent: bool = False) -> Call[list[Tensor]]:
    """With `latent`, v equals the first columns of k, and is not read.

    The caller says so, because the tuner plans on copies, which share no memory.
    """
    (batch, heads, rows, keys, *_), key_heads = p.sizes, p.k.shape[1]
    if not 0 < rows <= MOST_QUERIES:
        raise ValueError(f"decode takes from 1 to {MOST_QUERIES} queries, not {rows}")
    spec = _spec_of(p, latent)
    results, group, tile = variants.new_results(p), heads // key_heads, variants.ROWS_PER_WARPGROUP
    most_heads, packed_mask = torch.sym_min(group, tile // rows), []
    blocks, folds = multiprocessors(p.q), -(-group // most_heads)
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
        *(variants.signed_queries(p), k, None if latent else v, *(*results, None)[:2]),
        p.q.new_empty(partial_shape, dtype=torch.float32),
        None if p.sinks is None else p.sinks.float(),
        *(*score_mods, exponent_scale),
        *(key_heads, group, folds, most_heads),
        *variants.band_arguments(p, ragged=True)[:2],
        *(_folds_together(folds, blocks) if spec.wide else 1, batch, rows, keys),
        *sequences.ragged_arguments(p, counters=blocks),
        *packed_mask,
        *source,
    )

    def grid(tuning: Any, gpu: jit.Target) -> int:
        most_tiles = batch * heads * -(-keys // _SMALLEST_KEY_TILE)
        return torch.sym_min(blocks, most_tiles)

    return Call(results, spec, arguments, grid, {"keys": keys, "heads": batch * key_heads})
