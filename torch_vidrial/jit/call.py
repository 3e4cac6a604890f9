"""What a kernel's Python function returns: everything about a launch but its Tuning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from torch_vidrial.jit.target import Target

Result = TypeVar("Result")


@dataclass(slots=True)
class Call(Generic[Result]):
    """`Call(result)` alone launches nothing, as for an empty input."""

    result: Result
    """What the op returns: a new tensor, a tuple or list of them, or None."""
    spec: Any = None
    """A frozen dataclass of what is computed. Each distinct Spec is compiled separately."""
    arguments: tuple[Any, ...] = ()
    """One for each parameter of the kernel's `run`, or for the first ones of a body in Python."""
    grid: Callable[[Any, Target], int | tuple[int, ...]] = lambda tuning, gpu: 1
    """The number of blocks, in up to three dimensions."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes that decide which Tuning is fastest. Records group them by powers of two."""
    unsupported: str | None = None
    """Why the kernel cannot run this call. The reference then fills in the result."""

    def grid_of(self, tuning: Any, gpu: Target) -> tuple[int, ...]:
        """With all three sizes."""
        grid = self.grid(tuning, gpu)
        return (*grid, *(1,) * (3 - len(grid))) if isinstance(grid, tuple | list) else (grid, 1, 1)

    def bucket(self) -> dict[str, int]:
        return {
            name: 1 << (size - 1).bit_length() if size > 0 else 1
            for name, size in self.sizes.items()
        }


def tensors_in(result: Any) -> list[torch.Tensor]:
    items = result if isinstance(result, tuple | list) else (result,)
    return [item for item in items if isinstance(item, torch.Tensor)]


def leaves(x: Any) -> list[Any]:
    """Of nested tuples and lists."""
    return [leaf for item in x for leaf in leaves(item)] if isinstance(x, tuple | list) else [x]


def map_leaves(function: Callable[[Any], Any], x: Any) -> Any:
    if not isinstance(x, tuple | list):
        return function(x)
    items = [map_leaves(function, item) for item in x]
    return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)


def first_tensor(inputs: Sequence[Any]) -> torch.Tensor:
    """It decides the device."""
    return inputs[0] if isinstance(inputs[0], torch.Tensor) else tensors_in(leaves(inputs))[0]


def span_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last, with the gaps between them."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
