"""A peer: a Triton matrix product that reads K from the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_MOST_SPLITS = 16


@triton.jit
def _product(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor,
    k: tl.tensor,
    m: int,
    n: int,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    WEIGHT: tl.constexpr,
) -> None:
    # Tiles run down bands of 8 rows of tiles, so that neighbours share their operands in L2.
    band_tiles = 8 * tl.cdiv(n, TILE_N)
    band, tile = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(m, TILE_M) - 8 * band, 8)
    top, left = (8 * band + tile % height) * TILE_M, tile // height * TILE_N

    live = tl.load(k)
    split, splits = tl.program_id(1), tl.num_programs(1)
    whole = live // TILE_K
    share = tl.cdiv(tl.cdiv(live, TILE_K), splits)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(split * share, tl.minimum((split + 1) * share, whole)):
        at = step * TILE_K
        y = b.load([left, at]).T if WEIGHT else b.load([at, left])
        total = tl.dot(a.load([top, at]), y, total)
    # The last, partial tile is apart, so that the loop needs no mask.
    end = whole * TILE_K
    if (end < live) & (whole // tl.maximum(share, 1) == split):
        keep = end + tl.arange(0, TILE_K) < live
        last_a = a.load([top, end])
        last_b = b.load([left, end]).T if WEIGHT else b.load([end, left])
        last_a = tl.where(keep[None, :], last_a, tl.zeros_like(last_a))
        last_b = tl.where(keep[:, None], last_b, tl.zeros_like(last_b))
        total = tl.dot(last_a, last_b, total)

    rows, columns = top + tl.arange(0, TILE_M)[:, None], left + tl.arange(0, TILE_N)[None, :]
    tl.store(out + (split * m + rows) * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def _sum(
    parts: tl.tensor, out: tl.tensor, size: int, SPLITS: tl.constexpr, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    found = tl.load(parts + tl.arange(0, SPLITS)[:, None] * size + at, at[None, :] < size)
    tl.store(out + at, tl.sum(found, 0), at < size)


def matmul(a: Tensor, b: Tensor, k: Tensor) -> Tensor:
    """`a[:, :k] @ b[:k]`, for a row-major a, b in either order, and k within the capacity."""
    m, n, weight = a.shape[0], b.shape[1], b.stride(1) != 1
    tile_m, tile_n, tile_k, warps = (128, 256, 64, 8) if m > 64 else (64, 128, 128, 4)
    tile_m = min(tile_m, max(16, triton.next_power_of_2(m)))
    tiles = triton.cdiv(m, tile_m) * triton.cdiv(n, tile_n)
    # Too few tiles to fill the GPU: each is split along the live K, a power of two of ways.
    room = torch.cuda.get_device_properties(a.device).multi_processor_count // tiles
    splits = min(triton.next_power_of_2(room + 1) // 2 or 1, _MOST_SPLITS)

    out = a.new_empty(m, n)
    parts = out if splits == 1 else a.new_empty(splits, m, n, dtype=torch.float32)
    a_tiles = TensorDescriptor.from_tensor(a, [tile_m, tile_k])
    b_tiles = TensorDescriptor.from_tensor(
        b.T if weight else b, [tile_n, tile_k] if weight else [tile_k, tile_n]
    )
    _product[tiles, splits](
        *(a_tiles, b_tiles, parts, k, m, n, tile_m, tile_n, tile_k, weight),
        num_warps=warps,
        num_stages=4,
    )
    if splits > 1:
        _sum[(triton.cdiv(m * n, 256),)](parts, out, m * n, splits, 256)
    return out
