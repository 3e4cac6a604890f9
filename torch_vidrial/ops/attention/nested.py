"""SDPA on nested tensors. Jagged ones are packed sequences already, and strided ones are packed."""

import itertools
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import _torch_compat, jit
from torch_vidrial.ops.attention import dropout
from torch_vidrial.ops.attention.op import op
from torch_vidrial.ops.attention.params import check_offsets
from torch_vidrial.runtime import fallback


def _is_packed(x: Any) -> bool:
    """Whether it is (batch, heads, ragged length, head size), with no gaps between sequences."""
    return (
        x.layout == torch.jagged
        and x.dim() == 4
        and _torch_compat.ragged_dim(x) == 2
        and x.lengths() is None
    )


def is_strided(x: Tensor) -> bool:
    return x.is_nested and x.layout == torch.strided and x.dim() == 4


def _as_jagged(parts: list[Tensor], offsets: Tensor | None = None) -> Any:
    """From each sequence's (heads, length, head size)."""
    if offsets is None:
        ends = itertools.accumulate((x.shape[1] for x in parts), initial=0)
        offsets = torch.tensor(list(ends), device=parts[0].device)
    values = torch.cat([x.transpose(0, 1) for x in parts])
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)


def _strided_sdpa(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    queries, keys, values = (list(x.unbind()) for x in (query, key, value))
    if [x.shape[1] for x in keys] != [x.shape[1] for x in values]:
        raise ValueError("nested key and value must have the same lengths")
    k = _as_jagged(keys)
    out: Any = sdpa(_as_jagged(queries), k, _as_jagged(values, k.offsets()), None, *options)
    parts = out.transpose(1, 2).values().split([x.shape[1] for x in queries])
    return torch.nested.as_nested_tensor(list(parts)).transpose(1, 2)


def sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: str | None,
) -> Tensor:
    if attn_mask is None and all(is_strided(x) for x in (query, key, value)):
        return _strided_sdpa(query, key, value, dropout_p, is_causal, scale, enable_gqa, precision)
    if attn_mask is not None or not all(_is_packed(x) for x in (query, key, value)):
        if jit.on_gpu(query):
            fallback.announce(
                op.name, "of nested tensors, it takes 4-D ones with no gaps and no mask"
            )
        return _torch_compat.sdpa(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    # Equal offsets in two tensors cannot be told from unequal ones without reading them.
    if key.shape[2] != value.shape[2]:
        raise ValueError("nested key and value must be made from the same tensor of offsets")
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; "
            "for grouped heads, pass enable_gqa=True"
        )

    q, k, v = (x.values()[None] for x in (query, key, value))
    sequences = check_offsets(
        {"query's offsets": query.offsets(), "key's offsets": key.offsets()}, q
    )
    (out,) = op(
        q, k, v, causal=is_causal, top_left=True, scale=scale, dropout_p=dropout_p,
        seeds=dropout.seeds_for(q, dropout_p, sequences), q_offsets=query.offsets(),
        kv_offsets=key.offsets(), precision=precision,
    )  # fmt: skip
    packed, lengths = out.squeeze(0).transpose(0, 1), _torch_compat.known_lengths(query)
    return torch.nested.nested_tensor_from_jagged(packed, query.offsets(), **lengths).transpose(
        1, 2
    )
