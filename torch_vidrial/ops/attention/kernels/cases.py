"""Inputs for the command line, and the shapes that the shipped tables are measured on."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.attention import dropout, params
from torch_vidrial.ops.attention.kernels import configs
from torch_vidrial.ops.attention.kernels.configs import TABLE_HEAD_SIZES
from torch_vidrial.ops.built_in import E4M3

_DOCUMENT_LENGTH = 700


def _lengths(x: Tensor, capacity: int) -> Tensor:
    return torch.linspace(capacity / 8, capacity, x.shape[0], device=x.device).ceil().int()


def _paged(k: Tensor, v: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, keys = k.shape[0], k.shape[2] // page_size * page_size
    k, v = (
        x[:, :, :keys].unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1) for x in (k, v)
    )
    return k, v, torch.randperm(k.shape[0], device=k.device).view(batch, -1)


def _mask(kind: str, q: Tensor, keys: int) -> Tensor:
    batch, heads, rows, _ = q.shape
    row, key = torch.arange(rows, device=q.device)[:, None], torch.arange(keys, device=q.device)
    if kind == "padding":
        return key < _lengths(q, keys).view(-1, 1, 1, 1)
    if kind == "documents":
        same = row // _DOCUMENT_LENGTH == key // _DOCUMENT_LENGTH
        return (same & (key <= row)).repeat(batch, 1, 1, 1)
    if kind == "bias":
        return torch.randn(1, heads, rows, keys, device=q.device, dtype=q.dtype)
    raise ValueError(f"mask must be padding, documents or bias, not {kind!r}")


def _documents(q: Tensor, keys: int) -> Tensor:
    begins = torch.arange(keys, device=q.device).int() // _DOCUMENT_LENGTH * _DOCUMENT_LENGTH
    return torch.stack([begins, (begins + _DOCUMENT_LENGTH).clamp(max=keys)], 1)[None]


def example(
    device: str,
    batch: int = 4,
    heads: int = 16,
    length: int = 4096,
    head_size: int = 128,
    causal: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    keys: int | None = None,
    key_heads: int | None = None,
    value_size: int | None = None,
    mask: str | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    dropout_p: float = 0.0,
    packed: bool = False,
    padded: bool = False,
    page_size: int | None = None,
    alibi: bool = False,
    documents: bool = False,
    fp8_cache: bool = False,
) -> params.Params:
    """Random inputs of the op, laid out (batch, length, heads, head size) as models have them.

    `padded` gives the sequences lengths from an eighth of their capacity to all of it.
    """

    def tensor(heads: int, length: int, size: int) -> Tensor:
        return torch.randn(batch, length, heads, size, device=device, dtype=dtype).transpose(1, 2)

    q = tensor(heads, length, head_size)
    k = tensor(key_heads or heads, keys or length, head_size)
    v = tensor(key_heads or heads, keys or length, value_size or head_size)
    masked = _mask(mask, q, k.shape[2]) if mask else None
    lengths = [_lengths(x, x.shape[2]) if padded else None for x in (q, k)]
    offsets = [
        torch.arange(batch + 1, device=device) * x.shape[2] if packed else None for x in (q, k)
    ]
    page_table = None
    if page_size:
        k, v, page_table = _paged(k, v, page_size)
    if packed:
        q, k, v = (x.transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v))
    p = params.Params(
        q, k, v, causal=causal, mask=masked, left=window, right=window, softcap=softcap,
        sinks=torch.randn(heads, device=device) if sinks else None, dropout_p=dropout_p,
        seeds=dropout.seeds_for(q, dropout_p, batch), q_lengths=lengths[0], kv_lengths=lengths[1],
        page_table=page_table, q_offsets=offsets[0], kv_offsets=offsets[1],
        alibi_slopes=torch.logspace(-0.3, -2.4, heads, device=device)[None] if alibi else None,
        documents=_documents(q, keys or length) if documents else None,
    )  # fmt: skip
    if fp8_cache:
        k_scale, v_scale = 0.01 + 0.02 * torch.rand(2, k.shape[1], device=device)
        k, v = (
            (x / s[:, None, None]).clamp(-448, 448).to(E4M3)
            for x, s in ((k, k_scale), (v, v_scale))
        )
        p = p._replace(k=k, v=v, k_scale=k_scale, v_scale=v_scale)
    params.check(p)
    return p


def fp8_example(
    device: str,
    batch: int = 1,
    heads: int = 16,
    length: int = 16384,
    head_size: int = 128,
    causal: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    keys: int | None = None,
    key_heads: int | None = None,
    value_size: int | None = None,
    window: int | None = None,
    sinks: bool = False,
    packed: bool = False,
    padded: bool = False,
) -> params.Params:
    shape = batch, heads, length, head_size, causal, dtype, keys, key_heads, value_size
    p = example(device, *shape, window=window, sinks=sinks, packed=packed, padded=padded)
    return p._replace(precision="fp8")


def decode_example(
    device: str,
    batch: int = 8,
    heads: int = 32,
    key_heads: int = 8,
    length: int = 1,
    keys: int = 4096,
    head_size: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    value_size: int | None = None,
    mask: str | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    padded: bool = False,
    page_size: int | None = None,
    latent: bool = False,
    fp8_cache: bool = False,
) -> params.Params:
    p = example(
        *(device, batch, heads, length, head_size, True, dtype, keys, key_heads, value_size, mask),
        softcap=softcap,
        sinks=sinks,
        padded=padded,
        page_size=page_size,
        fp8_cache=fp8_cache,
    )
    return p._replace(q_lengths=None, v=p.k[..., : p.v.shape[3]] if latent else p.v)


def _case(size: int, causal: bool, batch: int, length: int, **more: Any) -> dict[str, Any]:
    shape = {"length": length, "batch": batch, "heads": 2048 // size}
    return {"head_size": size, "causal": causal, **shape, **more}


FORWARD_CASES = [
    _case(size, causal, batch, length)
    for size in TABLE_HEAD_SIZES
    for causal in (False, True)
    # Too little to fill the GPU, two ways to fill it about once, and three with 16,384 tokens.
    for batch, length in ((1, 256), (4, 256), (1, 1024), (32, 512), (8, 2048), (2, 8192))
] + [_case(64, False, 128, 128)]  # no other case at this size wins with 128 queries a block

DECODE_CASES: list[dict[str, Any]] = [{"head_size": size} for size in TABLE_HEAD_SIZES] + [
    {"head_size": 576, "value_size": 512, "heads": 128, "key_heads": 1, "latent": True}
]

BACKWARD_CASES = [
    _case(size, causal, batch, length, of=of)
    for size in TABLE_HEAD_SIZES
    for causal in (False, True)
    for of in ("q", *configs.key_passes(size, size))
    for batch, length in ((1, 256), (1, 1024), (32, 512), (4, 4096))
] + [_case(size, causal, 2, 8192, of="qkv") for size in (64, 96, 128) for causal in (False, True)]
