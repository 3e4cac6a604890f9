"""`flash_attn_with_kvcache`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.flash_attn import conventions
from torch_vidrial.ops.kvcache import op
from torch_vidrial.ops.kvcache.params import Params


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` into the caches from `cache_seqlens` on, and attends to what they hold.

    Tensors are (batch, length, heads, head size). `cache_seqlens` itself is left as it is. There is
    no backward. docs/flash_attn.md describes the other arguments.
    """
    if num_splits not in (0, 1):
        raise NotImplementedError(
            f"num_splits must be 0, to split the keys over the whole GPU, or 1, not {num_splits}"
        )
    left, right = conventions.window_of(window_size)
    p = Params(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, None, cache_batch_idx, cache_leftpad,
        block_table, softmax_scale, causal, left, right, conventions.softcap_of(softcap),
        rotary_interleaved, alibi_slopes, num_splits == 0,
    )  # fmt: skip
    if cache_seqlens is not None:
        p = p._replace(cache_seqlens=_on_device(cache_seqlens, p))
    tracked = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in p)
    out, lse = _ForwardOnly.apply(*p) if tracked else op.run(p)
    out = out.transpose(1, 2)
    return (out, conventions.flash_lse(lse)) if return_softmax_lse else out


def _on_device(cached: int | Tensor, p: Params) -> Tensor:
    if isinstance(cached, Tensor):
        return cached
    if not isinstance(cached, int | torch.SymInt):
        raise TypeError(f"cache_seqlens must be an int or a tensor, not {type(cached).__name__}")
    new = 0 if p.k is None else p.k.shape[1]
    if not 0 <= cached <= p.capacity - new:
        raise ValueError(
            f"cache_seqlens must be from 0 to the cache's {p.capacity} less the {new} new tokens, "
            f"not {cached}"
        )
    return torch.full(p.q.shape[:1], cached, dtype=torch.int32, device=p.q.device)


class _ForwardOnly(torch.autograd.Function):
    """Inference without `no_grad` works, as with flash-attn, and the caches gain no history."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        return op.run(Params(*inputs))

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> Any:
        raise NotImplementedError(op.FORWARD_ONLY)
