"""A peer: Triton decode attention, split along the keys, that reads the lengths from the device."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: float,
    capacity: int,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One share of one key head's live keys. Its query heads are the rows of a 16-row tile."""
    split, splits, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    live = tl.load(lengths + head // KEY_HEADS)
    share = tl.cdiv(tl.cdiv(live, TILE), splits) * TILE
    row, column, key = tl.arange(0, 16), tl.arange(0, SIZE)[None, :], tl.arange(0, TILE)
    query_head, real = head * GROUP + row, row < GROUP
    queries = tl.load(q + query_head[:, None] * SIZE + column, real[:, None], 0.0)
    first = head.to(tl.int64) * capacity * SIZE

    top = tl.full((16,), float("-inf"), tl.float32)
    mass = tl.zeros((16,), tl.float32)
    total = tl.zeros((16, SIZE), tl.float32)
    for start in range(split * share, tl.minimum((split + 1) * share, live), TILE):
        keep = start + key < live
        at = (start + key)[:, None] * SIZE + column
        scores = tl.dot(queries, tl.load(k + first + at, keep[:, None], 0.0).T)
        scores = tl.where(keep[None, :], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(v + first + at, keep[:, None], 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        top, mass = new_top, mass * decay + tl.sum(weights, 1)

    mass = tl.maximum(mass, 1.0)  # it is less only in a share with no keys
    part = query_head * splits + split
    tl.store(out + part[:, None] * SIZE + column, total / mass[:, None], real[:, None])
    tl.store(lse + part, top + tl.log2(mass), real)


@triton.jit
def _merge(
    parts: tl.tensor, lse: tl.tensor, out: tl.tensor, SPLITS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    part, column = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, SIZE)
    logs = tl.load(lse + part)
    weights = tl.exp2(logs - tl.max(logs, 0))
    total = tl.sum(tl.load(parts + part[:, None] * SIZE + column) * weights[:, None], 0)
    tl.store(out + tl.program_id(0) * SIZE + column, total / tl.sum(weights, 0))


def attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    """For contiguous tensors, one query, groups of up to 16 heads and lengths from 1 to capacity.

    Every sequence is split the same number of ways, so a ragged batch is not balanced.
    """
    (batch, heads, _, size), (_, key_heads, capacity, _) = q.shape, k.shape
    # The power of two that comes closest to two blocks on each multiprocessor.
    blocks = 2 * torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = triton.next_power_of_2(blocks // (batch * key_heads) + 1) // 2 or 1

    out = torch.empty_like(q)
    lse = q.new_empty(batch, heads, splits, dtype=torch.float32)
    parts = out if splits == 1 else lse.new_empty(batch, heads, splits, size)
    scale = math.log2(math.e) / math.sqrt(size)
    _attend[splits, batch * key_heads](
        *(q, k, v, lengths, parts, lse, scale, capacity, key_heads, heads // key_heads, size, 64),
        num_warps=4,
        num_stages=3,
    )
    if splits > 1:
        _merge[(batch * heads,)](parts, lse, out, splits, size)
    return out
