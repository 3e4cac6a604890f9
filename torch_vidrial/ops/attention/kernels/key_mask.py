"""The passes over a mask before decode: key_mask.cuh and key_mask_mod.cuh, in its folder."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention.mods import KEEPS
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.tuning.space import NoTuning

_WORD_BITS = 32


@dataclass(frozen=True)
class Spec:
    vector: int


def _formula(mask: Tensor) -> list[Tensor]:
    keys = mask.shape[3]
    words = F.pad(mask, (0, -keys % _WORD_BITS)).unflatten(3, (-1, _WORD_BITS)).long()
    bits = (words << torch.arange(_WORD_BITS, device=mask.device)).sum(-1)
    kept, key = mask.any((1, 2)), torch.arange(keys, device=mask.device)
    spans = torch.stack([key.where(kept, keys).amin(1), (key + 1).where(kept, 0).amax(1)], 1)
    return [bits.int(), spans.int()]


def _example(device: str, keys: int = 32768) -> tuple[Tensor]:
    return (torch.arange(keys, device=device).expand(8, 1, 1, -1) < keys // 2,)


@kernel(
    "_attention_key_mask",
    "attention/decode/key_mask.cuh",
    "attention::PackKeyMask",
    reference=_formula,
    example=_example,
    cases=[{"keys": 32768}, {"keys": 1001}],
)
def pack(mask: Tensor) -> Call[list[Tensor]]:
    """Of a (batch, 1, query, key) mask: its bits, and the span of keys that each sequence keeps."""
    batch, _, queries, keys = mask.shape
    bits = mask.new_empty((batch, 1, queries, -(-keys // _WORD_BITS)), dtype=torch.int32)
    spans = mask.new_empty((batch, 2), dtype=torch.int32)
    spec = Spec(16 if keys % 16 == 0 and mask.stride(3) == 1 else 1)
    return Call(
        [bits, spans], spec, (mask.view(torch.uint8), bits, spans), lambda tuning, gpu: batch
    )


def _listed(kinds: Tensor) -> Tensor:
    kept = (kinds & KEEPS).bool().any((1, 2))
    first, tiles = kept.sort(stable=True, descending=True)
    return torch.cat([kept.sum(1, keepdim=True), tiles * first], 1).int()


@kernel(
    "_attention_key_tiles",
    "attention/decode/key_mask_mod.cuh",
    "attention::ListKeyTiles",
    reference=_listed,
    example=lambda device: (torch.randint(1, 4, (3, 2, 1, 1500), device=device).byte(),),
)
def list_tiles(kinds: Tensor) -> Call[Tensor]:
    """For each sequence, the number of tiles in which some head keeps a key, and those tiles."""
    lists = kinds.new_empty((kinds.shape[0], 1 + kinds.shape[3]), dtype=torch.int32)
    return Call(lists, NoTuning(), (kinds, lists), lambda tuning, gpu: kinds.shape[0])
