"""From PyTorch's BlockMask, or from a mask_mod alone, to the kinds of the kernels' blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial.ops.attention.api import with_rank
from torch_vidrial.ops.attention.mods import BLOCK
from torch_vidrial.ops.flex_attention import block_kinds
from torch_vidrial.ops.live_sizes import check_integers
from torch_vidrial.tracing import Traced

_UNLIMITED = 1 << 30  # the block size of PyTorch's own mask that hides nothing


class Lists(NamedTuple):
    """As `block_kinds.Params` ends."""

    partial_counts: Tensor | None = None
    partial_cols: Tensor | None = None
    full_counts: Tensor | None = None
    full_cols: Tensor | None = None
    height: int = 0
    width: int = 0


def unpacked(block_mask: Any, q: Tensor, k: Tensor) -> tuple[Callable[..., Any], Lists]:
    """Its mask_mod and its lists. A block that is in neither list is hidden."""
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask must be PyTorch's BlockMask, not {type(block_mask).__name__}")
    height, width = block_mask.BLOCK_SIZE
    lengths = q.shape[2], k.shape[2]
    if (height, width) != (_UNLIMITED, _UNLIMITED) and tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for the lengths {tuple(block_mask.seq_lengths)}, "
            f"but query and key have {lengths}"
        )
    rows = -(-lengths[0] // height)
    partial = _checked("kv", block_mask.kv_num_blocks, block_mask.kv_indices, q, rows)
    full = _checked("full_kv", block_mask.full_kv_num_blocks, block_mask.full_kv_indices, q, rows)
    if height % BLOCK == 0 and width % BLOCK == 0:
        return block_mask.mask_mod, Lists(*partial, *full, height // BLOCK, width // BLOCK)

    # Blocks that cut across ours become part of the function.
    in_partial, in_full = (
        None if counts is None else block_kinds.listed(counts, cols, -(-lengths[1] // width))
        for counts, cols in (partial, full)
    )

    def among(blocks: Any, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Any:
        own = (b if blocks.shape[0] > 1 else 0), (h if blocks.shape[1] > 1 else 0)
        return blocks[(*own, query // height, key // width)]

    def mask_mod(*at: Tensor) -> Any:
        kept = among(in_partial, *at) & block_mask.mask_mod(*at)
        return kept if in_full is None else kept | among(in_full, *at)

    return mask_mod, Lists()


def _checked(name: str, counts: Any, cols: Any, q: Tensor, rows: int) -> tuple[Any, Any]:
    if counts is None:
        return None, None
    check_integers(f"block_mask.{name}_num_blocks", counts, "query", q)
    check_integers(f"block_mask.{name}_indices", cols, "query", q)
    counts, cols = with_rank(counts, 3), with_rank(cols, 4)
    batch, heads = q.shape[:2]
    fits = counts.dim() == 3 and counts.shape == cols.shape[:-1] and counts.shape[2] >= rows
    if not (fits and counts.shape[0] in (1, batch) and counts.shape[1] in (1, heads)):
        raise ValueError(
            f"block_mask.{name}_num_blocks and its indices have shapes {tuple(counts.shape)} and "
            f"{tuple(cols.shape)}, which do not broadcast to {(batch, heads, rows)} rows of blocks"
        )
    return counts.int(), cols.int()


def kinds_of(mask: Traced, lists: Lists, q: Tensor, k: Tensor) -> Tensor:
    """They are found once for all the sequences, or all the heads, that share them."""
    used = mask.graph.dependencies[mask.graph.value]
    given = [x for x in lists if isinstance(x, Tensor)]
    batch, heads = (
        q.shape[dim] if dim in used or any(x.shape[dim] != 1 for x in given) else 1
        for dim in (0, 1)
    )
    sizes = [batch, heads, q.shape[2], k.shape[2]]
    with torch.no_grad():
        kinds: Tensor = block_kinds.op(q, sizes, *mask, *lists)
    return kinds
