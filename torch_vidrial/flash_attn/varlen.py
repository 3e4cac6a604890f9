"""`flash_attn_varlen_func` and its packed forms."""

from collections.abc import Sequence

from torch import Tensor

from torch_vidrial.flash_attn import conventions, paged
from torch_vidrial.flash_attn.conventions import PACKED, Result
from torch_vidrial.ops.attention.api import varlen_attention
from torch_vidrial.ops.attention.params import check_offsets


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """`tv.varlen_attention`, which finds the longest sequence on the device.

    With `block_table`, keys and values are (pages, page size, heads, head size), and there is no
    backward. The log-sum-exp is (heads, tokens). The rest is as in `flash_attn_func`.
    """
    options = conventions.options_of(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    if block_table is None:
        found = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        check_offsets({"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}, q)
        lengths = cu_seqlens_k.diff()
        found = paged.attend(q, k, v, cu_seqlens_q, max_seqlen_q, lengths, block_table, **options)
    return found if isinstance(found, Tensor) else conventions.with_probabilities(*found)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func`, with `kv` as (tokens, 2, heads, head size)."""
    k, v = conventions.unpacked("kv", kv, PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func`, with `qkv` as (tokens, 3, heads, head size)."""
    q, k, v = conventions.unpacked("qkv", qkv, PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
