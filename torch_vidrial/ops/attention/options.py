"""All that shapes an attention call besides its three tensors."""

import math
from typing import NamedTuple

from torch import Tensor


def scale_for(scale: float | None, head_size: int) -> float:
    if scale is not None:
        return scale
    return 1 / math.sqrt(head_size) if head_size else 1.0


class Options(NamedTuple):
    """Ops take these as separate arguments, in this order. docs/attention.md has their meaning."""

    causal: bool = False
    top_left: bool = False  # whether positions count from the first key, or back from the last
    scale: float | None = None
    mask: Tensor | None = None  # with four dimensions
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    seeds: Tensor | None = None  # of dropout, one for each sequence
    q_lengths: Tensor | None = None
    kv_lengths: Tensor | None = None
    page_table: Tensor | None = None
    q_offsets: Tensor | None = None  # of sequences that are packed into a batch of one
    kv_offsets: Tensor | None = None

    @property
    def ragged(self) -> bool:
        """Whether the device says where the sequences lie."""
        return (
            self.q_lengths is not None
            or self.kv_lengths is not None
            or self.page_table is not None
            or self.q_offsets is not None
            or self.kv_offsets is not None
        )

    @property
    def reach(self) -> int | None:
        """How far to the right of its position a query sees."""
        return 0 if self.causal else self.right
