"""The pass that tells attention which blocks of a mask it can skip, or need not read."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention.mods import ALTERS, BLOCK, KEEPS
from torch_vidrial.ops.attention.params import MASK_DTYPES
from torch_vidrial.ops.built_in import kernel

_WORDS = BLOCK * BLOCK // 32


@dataclass(frozen=True)
class Spec:
    mask_type: torch.dtype
    vector: int
    by_keys: bool


def reference(mask: Tensor, by_keys: bool = False) -> list[Tensor]:
    def blocks(x: Tensor) -> Tensor:
        x = F.pad(x, (0, -x.shape[3] % BLOCK, 0, -x.shape[2] % BLOCK))
        return x.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).transpose(3, 4)

    boolean = mask.dtype == torch.bool
    kept, altered = map(blocks, (mask, ~mask) if boolean else (mask != -math.inf, mask != 0))
    kinds = (kept.any((4, 5)) * KEEPS + altered.any((4, 5)) * ALTERS).byte()
    if not boolean:
        return [kinds]
    kept = (kept.mT if by_keys else kept) | (kinds == KEEPS)[..., None, None]
    # From rows and columns to the threads and values of an accumulator.
    kept = kept.reshape(-1, 4, 2, 8, 8, 4, 2).permute(0, 1, 3, 5, 4, 2, 6)
    bits = kept.reshape(*kinds.shape, _WORDS, 32).long() << torch.arange(32, device=mask.device)
    return [kinds, bits.sum(-1).int()]


def _example(
    device: str, dtype: torch.dtype = torch.bool, keys: int = 4096, by_keys: bool = False
) -> tuple[Tensor, bool]:
    return torch.ones(2, 1, 4096, keys, device=device, dtype=dtype).tril(), by_keys


@kernel(
    "_attention_mask_summary",
    "attention/variants/mask_summary.cuh",
    "attention::MaskSummary",
    reference=reference,
    example=_example,
    cases=[
        {"dtype": dtype, "keys": keys, "by_keys": by_keys}
        for dtype in MASK_DTYPES
        for keys in (4096, 4095)
        for by_keys in (False, True)
    ],
)
def summarize(mask: Tensor, by_keys: bool = False) -> Call[list[Tensor]]:
    """The kind of each block of queries and keys and, for a bool mask, the block's bits."""
    batch, heads, rows, keys = mask.shape
    shape = (batch, heads, -(-rows // BLOCK), -(-keys // BLOCK))
    kinds, bits = mask.new_empty(shape, dtype=torch.uint8), None
    if mask.dtype == torch.bool:
        mask, bits = mask.view(torch.uint8), mask.new_empty((*shape, _WORDS), dtype=torch.int32)
    vector = 16 // mask.element_size()
    vector = vector if keys % vector == 0 and mask.stride(3) == 1 else 1
    return Call(
        [kinds] if bits is None else [kinds, bits],
        Spec(mask.dtype, vector, by_keys and bits is not None),
        (mask, kinds, bits),
        lambda tuning, gpu: kinds.numel(),
    )
