"""torch.ops.vidrial._flex_block_kinds: which blocks a mask_mod and a BlockMask hide or keep."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from torch_vidrial import tracing
from torch_vidrial.jit.call import Call
from torch_vidrial.jit.program import CppType
from torch_vidrial.ops.attention import mods
from torch_vidrial.ops.attention.mods import ALTERS, BLOCK, KEEPS
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.roles import Role
from torch_vidrial.tracing import bounds, printer
from torch_vidrial.tracing.interpreter import Values

_SIDE = 16  # so many blocks, squared, go to a thread block
_MOST_ELEMENTS = 1 << 24  # that the reference evaluates at once


class Params(NamedTuple):
    like: Annotated[Tensor, Role("-")]  # for the device
    sizes: list[int]  # the batch and the heads, or 1 where the mask is shared; the queries and keys
    function: str
    captured: list[Tensor]
    integers: list[int]
    reals: list[float]
    # A BlockMask's lists, and the size of its blocks as a number of ours.
    partial_counts: Tensor | None = None
    partial_cols: Tensor | None = None
    full_counts: Tensor | None = None
    full_cols: Tensor | None = None
    height: int = 0
    width: int = 0

    @property
    def traced(self) -> tracing.Traced:
        return tracing.Traced(self.function, self.captured, self.integers, self.reals)


@dataclass(frozen=True)
class Spec:
    mask_mod: CppType


def _new_kinds(p: Params) -> Tensor:
    batch, heads, queries, keys = p.sizes
    shape = batch, heads, -(-queries // BLOCK), -(-keys // BLOCK)
    return p.like.new_empty(shape, dtype=torch.uint8)


def listed(counts: Tensor, cols: Tensor, blocks: int) -> Tensor:
    """Whether each of so many blocks of a row is in its list."""
    counted = torch.arange(cols.shape[-1], device=cols.device) < counts[..., None]
    cols = cols.long().where(counted & (cols >= 0) & (cols < blocks), blocks)
    return counted.new_zeros((*cols.shape[:-1], blocks + 1)).scatter(-1, cols, True)[..., :blocks]


def _reference(p: Params) -> Tensor:
    (batch, heads, queries, keys), kinds, device = p.sizes, _new_kinds(p), p.like.device
    rows, cols = (torch.arange(count, device=device) for count in kinds.shape[2:])
    step = max(1, _MOST_ELEMENTS // max(1, batch * heads * keys * BLOCK))
    key = torch.arange(len(cols) * BLOCK, device=device).clamp(max=keys - 1).view(1, 1, 1, -1)
    for start in range(0, len(rows), step):
        part = kinds[:, :, start : start + step]
        query = torch.arange(part.shape[2] * BLOCK, device=device) + start * BLOCK
        at = mods.indices(batch, heads, query.clamp(max=queries - 1).view(1, 1, -1, 1), key)
        kept = Values(p.traced, at).result.expand(batch, heads, len(query), key.shape[3])
        kept = kept.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
        part.copy_(kept.any((3, 5)) * KEEPS + ~kept.all((3, 5)) * ALTERS)

    def among(counts: Tensor, own: Tensor) -> Tensor:
        found = listed(counts, own, -(-len(cols) // p.width))
        return found[:, :, rows[:, None] // p.height, cols // p.width]

    if p.partial_counts is not None and p.partial_cols is not None:
        kinds = kinds.where(among(p.partial_counts, p.partial_cols), ALTERS)
    if p.full_counts is not None and p.full_cols is not None:
        kinds = kinds.masked_fill(among(p.full_counts, p.full_cols), KEEPS)
    return kinds


def _example(device: str, length: int = 32768, document: int = 1100) -> Params:
    ids = torch.arange(length, device=device) // document

    def mask_mod(b: Any, h: Any, query: Any, key: Any) -> Any:
        return (ids[query] == ids[key]) & (query >= key)

    traced = tracing.trace(mask_mod, "mask_mod", "iiii", torch.bool, ids)
    return Params(ids, [1, 1, length, length], *traced)


@kernel(
    "_attention_mask_mod_blocks",
    "attention/variants/mask_mod_blocks.cuh",
    "attention::MaskModBlocks",
    reference=_reference,
    example=example_of(_example),
)
def find_kinds(p: Params) -> Call[Tensor]:
    kinds = _new_kinds(p)
    batch, heads, rows, cols = kinds.shape
    if 0 in kinds.shape:
        return Call(kinds)
    lists = p.partial_counts, p.partial_cols, p.full_counts, p.full_cols
    return Call(
        kinds,
        Spec(printer.struct(p.traced, bounds.members)),
        (kinds, *p.sizes[2:], *lists, p.height, p.width, *printer.arguments(p.traced)),
        lambda tuning, gpu: batch * heads * -(-rows // _SIDE) * -(-cols // _SIDE),
    )


op: Op[Params] = Op(
    "vidrial::_flex_block_kinds",
    Params,
    fake=_new_kinds,
    reference=_reference,
    kernels=[find_kinds],
    repeatable=True,
)
