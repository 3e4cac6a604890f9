"""FlexAttention's score_mod and mask_mod as the kernels get them, and their meaning in PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_vidrial.tracing import Traced
from torch_vidrial.tracing.interpreter import Values

# As in csrc/vidrial/attention/variants/mask_blocks.cuh.
BLOCK, KEEPS, ALTERS = 64, 1, 2


def indices(batch: int, heads: int, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
    """The four that a mod takes, to be broadcast."""
    each = (torch.arange(count, device=query.device) for count in (batch, heads))
    return next(each).view(-1, 1, 1, 1), next(each).view(1, -1, 1, 1), query, key


class Mods(NamedTuple):
    score: Traced | None
    mask: Traced | None
    kinds: Tensor | None  # of the mask's blocks. It decides only in those that keep and alter.
    header: str = ""  # with `struct`, a C++ form of the score mod, which takes the first tensors
    struct: str = ""
    arguments: int = 0

    @property
    def learns(self) -> bool:
        """Whether a captured tensor needs a gradient."""
        return self.score is not None and bool(self.score.graph.partials)

    def keeps(self, at: Sequence[Tensor]) -> Tensor:
        if self.mask is None or self.kinds is None:
            return at[0].new_ones((), dtype=torch.bool)
        kind = self.kinds[:, :, at[2].view(-1, 1) // BLOCK, at[3].view(-1) // BLOCK]
        return (kind == KEEPS) | ((kind != ALTERS) & Values(self.mask, at).result)

    def modified(self, scores: Tensor, at: Sequence[Tensor], kept: Tensor) -> Values | None:
        return None if self.score is None else Values(self.score, (scores, *at), kept)

    def new_gradients(self, like: Tensor) -> Tensor:
        """Zeros for those of the captured tensors, which lie end to end."""
        count = sum(x.numel() for x in self._learned().values())
        return like.new_zeros((1, 1, count // BLOCK + 1, BLOCK))

    def gradients_in(self, sums: Tensor) -> dict[int, Tensor]:
        """Views, by the places of their tensors."""
        found, start = {}, 0
        for place, x in self._learned().items():
            found[place] = sums.view(-1)[start : start + x.numel()].view(x.shape)
            start += x.numel()
        return found

    def chained(self, d_scores: Tensor, modified: Values | None, sums: Tensor) -> Tensor:
        """The gradient of the scores before the mod. Those of its tensors are added to `sums`."""
        if self.score is None or modified is None:
            return d_scores
        modified.add_gradients(d_scores, self.gradients_in(sums))
        return (d_scores * modified[self.score.graph.derivative]).where(d_scores != 0, 0)

    def _learned(self) -> dict[int, Tensor]:
        if self.score is None:
            return {}
        return {i: self.score.tensors[i] for i in self.score.graph.differentiable_tensors}
