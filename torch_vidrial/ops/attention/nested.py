"""SDPA on nested tensors. Jagged ones are packed sequences already."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops import autocast
from torch_vidrial.ops.attention import checks, op_inputs, pytorch
from torch_vidrial.ops.attention.forward import forward


def _is_packed(x: Any) -> bool:
    """Whether it is (batch, heads, ragged length, head size), with no gaps between sequences."""
    return x.layout == torch.jagged and x.dim() == 4 and x._ragged_idx == 2 and x.lengths() is None


def sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if attn_mask is not None or not all(_is_packed(x) for x in (query, key, value)):
        pytorch.announce(query, "of nested tensors, it takes jagged ones with no gaps and no mask")
        return pytorch.sdpa(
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

    q, k, v = autocast.as_autocast_would(*(x.values()[None] for x in (query, key, value)))
    offsets = {"query's offsets": query.offsets(), "key's offsets": key.offsets()}
    seeds = op_inputs.seeds_for_op(q, dropout_p, checks.check_offsets(offsets, q))
    rest = None, None, None, None, None, dropout_p, seeds, None, None, None, *offsets.values()
    out = forward(q, k, v, is_causal, True, scale, False, *rest)[0]
    return torch.nested.nested_tensor_from_jagged(
        out.squeeze(0).transpose(0, 1),
        query.offsets(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    ).transpose(1, 2)
