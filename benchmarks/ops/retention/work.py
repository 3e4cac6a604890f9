"""The inputs that every contender gets, and the two passes that are timed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

HEADS, HEAD_SIZE, TOKENS = 16, 64, 65536
PASSES = "forward", "training"
_MEMORY = 2048  # in tokens: longer than a chunk, so that the state matters to the result

Mixer = Callable[..., Tensor]  # of q, k, v and log_g


def inputs(
    batch: int,
    length: int,
    key_heads: int = HEADS,
    head_size: int = HEAD_SIZE,
    device: str = "cuda",
) -> list[Tensor]:
    q, k, v = (
        torch.randn(batch, length, heads, head_size, dtype=torch.bfloat16, device=device)
        for heads in (HEADS, key_heads, key_heads)
    )
    return [q, k, v, torch.rand(batch, length, key_heads, device=device) * (-2 / _MEMORY)]


class Work:
    def __init__(self, batch: int, length: int, device: str = "cuda") -> None:
        self._inputs = inputs(batch, length, device=device)
        self._d_out = torch.randn_like(self._inputs[0])

    def forward(self, mixer: Mixer) -> tuple[Tensor, ...]:
        return (mixer(*self._inputs),)

    def training(self, mixer: Mixer) -> tuple[Tensor, ...]:
        """The output, and the gradients of the inputs that the mixer reads."""
        leaves = [x.detach().requires_grad_() for x in self._inputs]
        out = mixer(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, self._d_out, allow_unused=True)


def not_finite(results: Sequence[Tensor]) -> str | None:
    """The contenders compute different things, so this is all that each replay is held to."""
    return None if results[0].sum(dtype=torch.float32).isfinite() else "it is not finite"
