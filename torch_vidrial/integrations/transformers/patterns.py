"""What a query sees, in memory that is linear in the length."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


class Documents(NamedTuple):
    """Of a batch's keys, in the forms that the op takes."""

    starts: Tensor  # (B, keys): is the first of its document
    bounds: Tensor  # (B, keys, 2)
    offsets: Tensor | None  # into the flattened batch. A graph cannot know how many there are.


class Pattern(NamedTuple):
    """The last query stands at the last filled key."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    filled: int | None = None  # of a static cache's slots, if the host knows
    lengths: Tensor | None = None  # (B,): the same, in a graph
    live: Tensor | None = None  # (B, 1, 1, keys): is not padding
    documents: Documents | None = None
    searched: bool = False  # whether `position_ids` has been searched for documents

    @property
    def is_causal_at_most(self) -> bool:
        """Whether SDPA would need no mask, were there as many queries as keys."""
        no_window = self.left is None and self.right is None
        return no_window and self.lengths is None and self.live is None and self.documents is None


def documents_from(starts: Tensor) -> Documents | None:
    traced = is_tracing(starts)
    if not traced and not starts[:, 1:].any():
        return None
    numbers = starts.cumsum(1)
    sides = [torch.searchsorted(numbers, numbers, right=x, out_int32=True) for x in (False, True)]
    offsets = None
    if not traced:
        first = sides[0] == torch.arange(starts.shape[1], device=starts.device)
        offsets = torch.cat([first.flatten(), first.new_ones(1)]).nonzero().flatten().int()
    return Documents(starts, torch.stack(sides, 2), offsets)


def dense(pattern: Pattern, batch: int, rows: int, keys: int, device: torch.device) -> Tensor:
    """The (B, 1, L, S) bool mask that says the same."""
    key, row = torch.arange(keys, device=device), torch.arange(-rows, 0, device=device)[:, None]
    filled = keys if pattern.filled is None else pattern.filled
    end = filled if pattern.lengths is None else pattern.lengths.view(-1, 1, 1, 1)
    at, key = row + end, key[:filled]
    keep = key <= at if pattern.causal else key >= 0
    if pattern.left is not None:
        keep = keep & (key >= at - pattern.left)
    if pattern.right is not None:
        keep = keep & (key <= at + pattern.right)
    if pattern.live is not None:
        keep = keep & pattern.live
    if pattern.documents is not None:
        own = pattern.documents.bounds[:, None].gather(2, at.expand(batch, 1, rows, 2))
        keep = keep & (key >= own[..., :1]) & (key < own[..., 1:])
    if pattern.filled is not None:
        keep = torch.nn.functional.pad(keep, (0, keys - filled))
    return keep.expand(batch, 1, rows, keys)
