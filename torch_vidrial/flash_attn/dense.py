"""`flash_attn_func` and its packed forms."""

from collections.abc import Sequence

from torch import Tensor

from torch_vidrial.flash_attn import conventions
from torch_vidrial.flash_attn.conventions import DENSE, Result
from torch_vidrial.ops.attention.api import attention


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`tv.attention` over (batch, length, heads, head size) tensors.

    The backward is deterministic either way. With `return_attn_probs`, the result is the output,
    the (batch, heads, length) log-sum-exp and an empty tensor.
    """
    conventions.check_rank(DENSE, q=q, k=k, v=v)
    options = conventions.options_of(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    found = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    if isinstance(found, Tensor):
        return found.transpose(1, 2)
    return conventions.with_probabilities(found[0].transpose(1, 2), found[1])


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func`, with `kv` as (batch, length, 2, heads, head size)."""
    k, v = conventions.unpacked("kv", kv, DENSE)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func`, with `qkv` as (batch, length, 3, heads, head size)."""
    q, k, v = conventions.unpacked("qkv", qkv, DENSE)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
