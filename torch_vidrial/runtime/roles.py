"""What an op's tensors are. Autocast, autograd, vmap and DTensor have no lists of their own."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Role:
    """Annotates a tensor among an op's parameters, or describes one of its results."""

    dims: str = ""
    """As in einsum, a letter for each dimension that may be split, and a dash for the others.

    `b` is the batch. A tensor with fewer dimensions lacks the first letters. If a letter is split,
    an input that lacks it is replicated, and a result that lacks it is a partial sum.
    """
    grad: bool = False
    """Whether it is differentiable."""
    autocast: bool = False
    shared: str = ""
    """The letters along which it may be broadcast or grouped, as key heads are."""
    from_start: tuple[str, Callable[[Tensor, int], Tensor]] | None = None
    """A letter that its values count along, and their form for a shard with a given start."""
    random: bool = False
    """Whether ranks may have drawn it differently. They then all take the first rank's."""
