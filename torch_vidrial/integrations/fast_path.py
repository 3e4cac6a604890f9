"""The two fused ops of PyTorch's inference fast path, which never call SDPA by its name.

Calls with a mask or nested tensors stay with them. Their results differ from SDPA's: padded
positions become zeros, and a row that sees no key becomes NaN.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial import _torch_compat
from torch_vidrial.integrations import routing, standings, state
from torch_vidrial.integrations.stand_in import StandIn
from torch_vidrial.ops.attention.sdpa import scaled_dot_product_attention
from torch_vidrial.runtime import reporting

_native_attention = _torch_compat.native_multi_head_attention
_native_layer = _torch_compat.transformer_encoder_layer


def _is_ours(x: Tensor, heads: int, mask: Tensor | None) -> bool:
    reason: str | None
    if routing.calls_taken(x) == state.NONE:
        reason = routing.why_not_taken(x) if reporting.sessions else ""
    elif mask is not None or x.is_nested or x.dtype == torch.float64:
        reason = "it has a mask, nested tensors or float64"
    else:
        q = x.unflatten(-1, (heads, -1)).transpose(-2, -3)
        reason = standings.reason_to_leave(q, q, q, False, 0.0)
    if reason is not None and reporting.sessions:
        reporting.note("the fast path of multi-head attention", reason)
    return reason is None


def _self_attention(
    x: Tensor, heads: int, weight: Tensor, bias: Tensor, out_weight: Tensor, out_bias: Tensor
) -> Tensor:
    q, k, v = F.linear(x, weight, bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = scaled_dot_product_attention(q, k, v, precision=routing.precision_of(state.taken()))
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)


def _attention(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 13:  # as nn.MultiheadAttention calls it
        query, key, value, _, *parameters, mask, need_weights, _, _ = args
        if (
            query is key
            and key is value
            and not need_weights
            and _is_ours(query, parameters[0], mask)
        ):
            return _self_attention(query, *parameters), None
    return _native_attention(*args, **kwargs)


def _layer(*args: Any, **kwargs: Any) -> Any:
    # nn.TransformerEncoderLayer passes 20.
    if len(args) != 20 or not _is_ours(args[0], args[2], args[18]):
        return _native_layer(*args, **kwargs)
    x, width, *attention, gelu, norm_first, eps = args[:10]
    first_norm, second_norm, up, down = args[10:12], args[12:14], args[14:16], args[16:18]

    def norm(x: Tensor, parameters: Any) -> Tensor:
        return F.layer_norm(x, (width,), parameters[0], parameters[1], eps)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if gelu else F.relu(hidden), *down)

    if norm_first:
        x = x + _self_attention(norm(x, first_norm), *attention)
        return (x + feed_forward(norm(x, second_norm))).contiguous()
    x = norm(x + _self_attention(x, *attention), first_norm)
    return norm(x + feed_forward(x), second_norm)


STAND_INS = StandIn(_native_attention, _attention), StandIn(_native_layer, _layer)
