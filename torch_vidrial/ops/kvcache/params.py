"""The parameters of torch.ops.vidrial._attention_kvcache, and their one validation."""

from typing import NamedTuple

from torch import Tensor

from torch_vidrial.ops.attention import params as attention
from torch_vidrial.ops.attention.api import with_rank
from torch_vidrial.ops.live_sizes import check_device, check_integers


class Params(NamedTuple):
    """Those of `flash_attn_with_kvcache`. Tensors are (batch or page, token, head, feature)."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None = None
    v: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    cache_seqlens: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    block_table: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    rotary_interleaved: bool = True
    alibi_slopes: Tensor | None = None
    may_split: bool = True  # whether several blocks may share a sequence's keys

    @property
    def page_table(self) -> Tensor | None:
        """With `cache_batch_idx`, each sequence has one page."""
        return self.block_table if self.cache_batch_idx is None else self.cache_batch_idx[None].mT

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[1] * (
            1 if self.block_table is None else self.block_table.shape[1]
        )

    @property
    def queries_advance(self) -> bool:
        """Else the rotary embedding gives all of a sequence's queries the first one's position."""
        return self.causal or self.left is not None or self.right is not None

    def for_attention(self) -> attention.Params:
        """Of the cache as it is, with its left padding."""
        q, k, v = (x.transpose(1, 2) for x in (self.q, self.k_cache, self.v_cache))
        table, slopes = self.page_table, self.alibi_slopes
        if table is None and k.shape[0] > q.shape[0]:
            k, v = k[: q.shape[0]], v[: q.shape[0]]
        return attention.Params(
            q, k, v, causal=self.causal, scale=self.scale, return_lse=True,
            left=self.left, right=self.right, softcap=self.softcap, kv_lengths=self.cache_seqlens,
            page_table=table, alibi_slopes=None if slopes is None else with_rank(slopes, 2),
        )  # fmt: skip


def check(p: Params) -> None:
    """It covers the attention too, so that a call that raises has appended nothing."""
    for name in "q", "k_cache", "v_cache":
        check_device(name, x := getattr(p, name), "q", p.q)
        if x.dim() != 4:
            raise ValueError(
                f"{name} must be (batch, length, heads, head size), not {tuple(x.shape)}"
            )
    if p.k_cache.shape[:3] != p.v_cache.shape[:3]:
        raise ValueError(
            f"k_cache of shape {tuple(p.k_cache.shape)} does not match "
            f"v_cache of shape {tuple(p.v_cache.shape)}"
        )
    _check_sequences(p)
    if p.alibi_slopes is not None:
        check_device("alibi_slopes", p.alibi_slopes, "q", p.q)
    attention.check(p.for_attention())
    if p.k is not None or p.v is not None:
        _check_new_tokens(p)
    if p.rotary_cos is not None or p.rotary_sin is not None:
        _check_rotary(p)


def _check_sequences(p: Params) -> None:
    batch = p.q.shape[0]
    for name in "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table":
        if (x := getattr(p, name)) is None:
            continue
        check_integers(name, x, "q", p.q)
        rank = 2 if name == "block_table" else 1
        if x.dim() != rank or x.shape[0] != batch:
            raise ValueError(
                f"{name} must be {rank}-D, with the batch size {batch} first, "
                f"but has shape {tuple(x.shape)}"
            )
        if p.block_table is not None and name in ("cache_batch_idx", "cache_leftpad"):
            raise ValueError(f"block_table cannot be combined with {name}")
    if p.cache_leftpad is not None:
        (k_sequence, k_token), (v_sequence, v_token) = map(token_strides, (p.k_cache, p.v_cache))
        if k_sequence * v_token != k_token * v_sequence:
            raise ValueError("with cache_leftpad, k_cache and v_cache must have the same layout")


def token_strides(cache: Tensor) -> tuple[int, int]:
    """From one sequence to the next, and from one token to the next. Zero if there is no next."""
    sequence, token = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    return sequence, token


def _check_like_q(name: str, x: Tensor, q: Tensor) -> None:
    check_device(name, x, "q", q)
    if x.dtype != q.dtype:
        raise TypeError(f"{name} must have q's dtype, {q.dtype}, not {x.dtype}")


def _check_new_tokens(p: Params) -> None:
    if p.k is None or p.v is None or p.cache_seqlens is None:
        raise ValueError("to append to the cache, pass all of k, v and cache_seqlens")
    for name, x, cache in ("k", p.k, p.k_cache), ("v", p.v, p.v_cache):
        _check_like_q(name, x, p.q)
        if x.dim() != 4 or x.shape != (p.q.shape[0], p.k.shape[1], *cache.shape[2:]):
            raise ValueError(
                f"{name} must be (batch, new tokens, heads, head size), with q's batch and the "
                f"cache's {tuple(cache.shape[2:])}, and as long as the other, not {tuple(x.shape)}"
            )
        if any(cache.stride(dim) == 0 and cache.shape[dim] > 1 for dim in range(4)):
            raise ValueError(f"{name}_cache is expanded, so it cannot be appended to")
    if p.k.shape[1] > p.capacity:
        raise ValueError(f"{p.k.shape[1]} new tokens overflow the cache's {p.capacity}")


def _check_rotary(p: Params) -> None:
    cos, sin = p.rotary_cos, p.rotary_sin
    if cos is None or sin is None or p.k is None:
        raise ValueError("the rotary embedding needs all of rotary_cos, rotary_sin, k and v")
    _check_like_q("rotary_cos", cos, p.q)
    _check_like_q("rotary_sin", sin, p.q)
    shape, size = cos.shape, p.q.shape[3]
    if len(shape) != 2 or sin.shape != shape or shape[0] < p.capacity or 2 * shape[1] > size:
        raise ValueError(
            f"rotary_cos and rotary_sin must both have a row for each of the cache's {p.capacity} "
            f"positions, and at most {size // 2} columns, but have shapes {tuple(shape)} and "
            f"{tuple(sin.shape)}"
        )
