"""The kernels' own order of features, csrc/vidrial/retention/features.cuh, for their references."""

import torch
from torch import Tensor

_BLOCK = 8


def coordinates(head_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The two of each feature, as (pair, feature)."""
    blocks = head_size // _BLOCK
    high, low = torch.tril_indices(blocks, blocks, device=device)[..., None] * _BLOCK
    feature = torch.arange(_BLOCK * _BLOCK, device=device)
    return high + feature // _BLOCK, low + feature % _BLOCK


def copies(head_size: int, device: torch.device) -> Tensor:
    high, low = coordinates(head_size, device)
    return 1 + (high // _BLOCK != low // _BLOCK)


def features(x: Tensor) -> Tensor:
    high, low = coordinates(x.shape[-1], x.device)
    return x[..., high] * x[..., low]
