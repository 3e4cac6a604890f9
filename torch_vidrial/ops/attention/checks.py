"""Argument checks. Each error names its argument, and comes before any launch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.attention.options import Options
from torch_vidrial.ops.live_sizes import check_device, check_integers

# A scale beyond this overflows float32 once the kernel has multiplied it by log2(e).
_LARGEST_SCALE = 1e38
MASK_DTYPES = (torch.bool, torch.bfloat16, torch.float16, torch.float32)


def _check_alike(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise TypeError(
            "query, key and value must have one floating-point dtype, but have "
            f"{q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(
            "query, key and value must be on one device, but are on "
            f"{q.device}, {k.device} and {v.device}"
        )


def check_tensors(
    q: Tensor, k: Tensor, v: Tensor, page_table: Tensor | None = None
) -> tuple[int, ...]:
    """Returns the batch size, the heads, queries and keys, and the head and value sizes."""
    try:
        batch, heads, rows, head_size = q.shape
        key_batch, key_heads, keys, key_size = k.shape
        value_batch, value_heads, values, value_size = v.shape
    except ValueError:
        raise ValueError(
            "query, key and value must be (batch, heads, length, head size), but have shapes "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        ) from None
    _check_alike(q, k, v)
    if head_size != key_size:
        raise ValueError(f"query has head size {head_size}, but key has {key_size}")
    if keys != values:
        raise ValueError(f"key has length {keys}, but value has length {values}")
    if key_batch != value_batch or (page_table is None and batch != key_batch):
        raise ValueError(
            "query, key and value must have one batch size, but have "
            f"{batch}, {key_batch} and {value_batch}"
        )
    if key_heads != value_heads:
        raise ValueError(f"key has {key_heads} heads, but value has {value_heads}")
    check_grouping(heads, key_heads, "key")
    if page_table is not None:
        _check_per_sequence("page_table", page_table, q, batch, rank=2)
        keys *= page_table.shape[1]
    return batch, heads, rows, keys, head_size, value_size


def check_grouping(query_heads: int, heads: int, name: str) -> None:
    if query_heads != heads and (heads == 0 or query_heads % heads != 0):
        raise ValueError(f"query's {query_heads} heads are not a multiple of {name}'s {heads}")


def check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")


def check_mask_type(name: str, mask: Tensor, q: Tensor) -> None:
    check_device(name, mask, "query", q)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point, not {mask.dtype}")


def check_mask(name: str, mask: Tensor, q: Tensor, scores_shape: tuple[int, ...]) -> None:
    check_mask_type(name, mask, q)
    pairs = zip(reversed(mask.shape), reversed(scores_shape), strict=False)
    if mask.dim() > len(scores_shape) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(
            f"{name} of shape {tuple(mask.shape)} does not broadcast to {scores_shape}"
        )


def _check_per_sequence(name: str, integers: Tensor, q: Tensor, count: int, rank: int = 1) -> None:
    check_integers(name, integers, "query", q)
    if integers.dim() != rank or integers.shape[0] != count:
        raise ValueError(
            f"{name} must have {rank} dimensions, the first of them the batch size {count}, "
            f"but has shape {tuple(integers.shape)}"
        )


def check_offsets(offsets: Mapping[str, Any], q: Tensor) -> int:
    """Of the queries and of the keys. Returns the number of sequences."""
    for name, x in offsets.items():
        check_integers(name, x, "query", q)
    first, second = (tuple(x.shape) for x in offsets.values())
    if len(first) != 1 or first != second or first[0] == 0:
        raise ValueError(
            f"{' and '.join(offsets)} must each hold one offset more than there are sequences, "
            f"but have shapes {first} and {second}"
        )
    count: int = first[0] - 1
    return count


def _check_sequences(options: Options, q: Tensor) -> int:
    """Returns their number."""
    lengths = {"q_lengths": options.q_lengths, "kv_lengths": options.kv_lengths}
    if options.q_offsets is None and options.kv_offsets is None:
        for name, x in lengths.items():
            if x is not None:
                _check_per_sequence(name, x, q, q.shape[0])
        return q.shape[0]
    others = (*lengths.values(), options.page_table, options.mask)
    if q.shape[0] != 1 or any(x is not None for x in others):
        raise ValueError("with offsets, the op takes a batch of one, and no mask, lengths or pages")
    return check_offsets({"q_offsets": options.q_offsets, "kv_offsets": options.kv_offsets}, q)


def check_sinks(sinks: Tensor, q: Tensor) -> None:
    check_device("sinks", sinks, "query", q)
    if sinks.shape != q.shape[1:2] or not sinks.is_floating_point():
        raise ValueError(
            f"sinks must be {q.shape[1]} floats, one for each query head, "
            f"but is {sinks.dtype} of shape {tuple(sinks.shape)}"
        )


def check_window(window: tuple[int | None, int | None]) -> None:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be (left, right), not {window!r}")
    for side in window:
        if side is not None and (not isinstance(side, int | torch.SymInt) or side < 0):
            raise ValueError(f"each side of window must be None or an int from 0, not {side!r}")


def check_options(options: Options, q: Tensor, scores_shape: tuple[int, ...]) -> None:
    _, _, scale, mask, left, right, softcap, sinks, dropout_p, seeds = options[:10]
    sequences = _check_sequences(options, q) if options.ragged else scores_shape[0]
    if scale is not None and not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        raise ValueError(f"scale must be finite and at most {_LARGEST_SCALE:g}, not {scale}")
    if mask is not None:
        check_mask("mask", mask, q, scores_shape)
        if mask.dim() != 4 or (mask.dtype not in MASK_DTYPES and mask.dtype != q.dtype):
            raise ValueError(
                f"the op takes a 4-D mask of {MASK_DTYPES}, not {mask.dim()}-D of {mask.dtype}"
            )
    if left is not None or right is not None:
        check_window((left, right))
    if softcap is not None and not 0 < softcap <= _LARGEST_SCALE:
        raise ValueError(f"softcap must be positive and at most {_LARGEST_SCALE:g}, not {softcap}")
    if sinks is not None:
        check_sinks(sinks, q)
    if dropout_p or seeds is not None:
        check_dropout(dropout_p)
        if seeds is None or seeds.dtype != torch.int64:
            raise TypeError("with dropout_p, the op needs int64 seeds")
        _check_per_sequence("seeds", seeds, q, sequences)
