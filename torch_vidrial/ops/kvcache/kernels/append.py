"""The append and the rotary embedding, csrc/vidrial/kvcache/append.cuh."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import LARGEST_COUNT, example_of, kernel
from torch_vidrial.ops.kvcache import reference
from torch_vidrial.ops.kvcache.params import Params

_HEADS_A_BLOCK = 8


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    aligned: bool  # whether every run of features is a multiple of 16 bytes


def _example(
    device: str,
    batch: int = 16,
    heads: int = 32,
    key_heads: int = 8,
    length: int = 1,
    keys: int = 1024,
    head_size: int = 128,
    interleaved: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Params:
    def random(tokens: int, heads: int) -> Tensor:
        return torch.randn(batch, tokens, heads, head_size, device=device, dtype=dtype)

    angles = 6 * torch.rand(keys, head_size // 2, device=device)
    return Params(
        random(length, heads), random(keys, key_heads), random(keys, key_heads),
        random(length, key_heads), random(length, key_heads),
        angles.cos().to(dtype), angles.sin().to(dtype),
        torch.randint(keys - length + 1, (batch,), device=device, dtype=torch.int32),
        causal=True, rotary_interleaved=interleaved,
    )  # fmt: skip


@kernel(
    "_attention_kvcache",
    "kvcache/append.cuh",
    "kvcache::Append",
    mutates=("k_cache", "v_cache"),
    reference=reference.append,
    scaled_by=("q",),
    example=example_of(_example),
)
def append(p: Params) -> Call[list[Tensor]]:
    """Updates the caches, and gives the queries and the lengths to attend with."""
    assert p.k is not None and p.v is not None
    (batch, rows, heads, head_size), (_, new, key_heads, value_size) = p.q.shape, p.v.shape
    q, lengths = results = [p.q.new_empty(p.q.shape), p.q.new_empty(batch, dtype=torch.int32)]
    tiles = -(-heads // _HEADS_A_BLOCK) + 2 * -(-key_heads // _HEADS_A_BLOCK)
    blocks = batch * torch.sym_max(rows, new) * tiles
    if torch.sym_max(blocks, p.capacity) > LARGEST_COUNT:
        return Call(results, unsupported="a length, or the number of tiles, is over 2^29")
    pairs = 0 if p.rotary_cos is None else p.rotary_cos.shape[1]
    spec = Spec(q.dtype, all(size % 8 == 0 for size in (head_size, value_size, pairs)))
    arguments = (
        *(p.q, p.k, p.v, q, p.k_cache, p.v_cache, p.rotary_cos, p.rotary_sin),
        *(p.cache_seqlens, p.page_table, lengths),
        *(p.capacity, p.rotary_interleaved, p.queries_advance),
    )
    return Call(results, spec, arguments, lambda tuning, gpu: blocks)
