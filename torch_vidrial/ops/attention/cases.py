"""Inputs for the command line, and the shapes that the shipped tables are measured on."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.attention import backward_configs, op_inputs
from torch_vidrial.ops.attention.variants import TABLE_HEAD_SIZES

_DOCUMENT_LENGTH = 700


def _mask(kind: str, q: Tensor, keys: int) -> Tensor:
    batch, heads, rows, _ = q.shape
    row, key = torch.arange(rows, device=q.device)[:, None], torch.arange(keys, device=q.device)
    if kind == "padding":
        lengths = torch.linspace(keys / 8, keys, batch, device=q.device)
        return key < lengths.view(-1, 1, 1, 1)
    if kind == "documents":
        same = row // _DOCUMENT_LENGTH == key // _DOCUMENT_LENGTH
        return (same & (key <= row)).repeat(batch, 1, 1, 1)
    if kind == "bias":
        return torch.randn(1, heads, rows, keys, device=q.device, dtype=q.dtype)
    raise ValueError(f"mask must be padding, documents or bias, not {kind!r}")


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
) -> tuple[Any, ...]:
    """Random inputs of the op, laid out (batch, length, heads, head size) as models have them."""

    def tensor(heads: int, length: int, size: int) -> Tensor:
        return torch.randn(batch, length, heads, size, device=device, dtype=dtype).transpose(1, 2)

    q = tensor(heads, length, head_size)
    k = tensor(key_heads or heads, keys or length, head_size)
    v = tensor(key_heads or heads, keys or length, value_size or head_size)
    return (
        *(q, k, v, causal, False, None, False),
        _mask(mask, q, k.shape[2]) if mask else None,
        *(window, window, softcap),
        torch.randn(heads, device=device) if sinks else None,
        *(dropout_p, op_inputs.seeds_for_op(q, dropout_p)),
    )


def _case(size: int, causal: bool, batch: int, length: int, **more: Any) -> dict[str, Any]:
    shape = {"length": length, "batch": batch, "heads": 2048 // size}
    return {"head_size": size, "causal": causal, **shape, **more}


FORWARD_CASES = [
    _case(size, causal, batch, length)
    for size in TABLE_HEAD_SIZES
    for causal in (False, True)
    # Too little to fill the GPU, two ways to fill it about once, and three with 16,384 tokens.
    for batch, length in ((1, 256), (4, 256), (1, 1024), (32, 512), (8, 2048), (2, 8192))
]

BACKWARD_CASES = [
    _case(size, causal, batch, length, of=of)
    for size in TABLE_HEAD_SIZES
    for causal in (False, True)
    for of in ("q", *backward_configs.key_passes(size, size))
    for batch, length in ((1, 256), (1, 1024), (32, 512), (4, 4096))
]
