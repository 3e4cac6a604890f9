"""What a model carries to our attention in place of a mask, as it would a BlockMask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.integrations.transformers import patterns
from torch_vidrial.integrations.transformers.patterns import Pattern
from torch_vidrial.integrations.transformers.refusals import refusal

_OPERATORS = (
    *("invert", "and", "rand", "or", "ror", "xor", "rxor", "add", "radd", "mul", "rmul"),
    *("sub", "rsub", "eq", "ne", "lt", "le", "gt", "ge"),
)


class LazyMask:
    """A (B, 1, L, S) bool mask, which is built only for a model that computes with it."""

    dtype, ndim, requires_grad = torch.bool, 4, False

    def __init__(
        self, pattern: Pattern, batch: int, rows: int, keys: int, device: torch.device
    ) -> None:
        self.pattern, self.device = pattern, device
        self.shape = batch, 1, rows, keys
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        batch, _, rows, keys = self.shape
        if torch.compiler.is_compiling():  # a checkpoint's graph may have no side effect
            return patterns.dense(self.pattern, batch, rows, keys, self.device)
        if self._dense is None:
            self._dense = patterns.dense(self.pattern, batch, rows, keys, self.device)
        return self._dense

    def dim(self) -> int:
        return 4

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def contiguous(self) -> "LazyMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        """A model that is spread over devices moves it from layer to layer."""
        moved = torch.empty(0, dtype=torch.bool, device=self.device).to(*args, **kwargs)
        if moved.dtype != torch.bool:
            return self.dense().to(*args, **kwargs)
        if moved.device == self.device:
            return self
        batch, _, rows, keys = self.shape
        return LazyMask(_moved(self.pattern, moved.device), batch, rows, keys, moved.device)

    def __getitem__(self, index: Any) -> "LazyMask | Tensor":
        """Stays lazy if at most the earlier queries are dropped."""
        batch, _, rows, keys = self.shape
        parts = list(index) if isinstance(index, tuple) else [index]
        if parts and parts[0] is Ellipsis:
            parts = [slice(None)] * (5 - len(parts)) + parts[1:]
        if len(parts) == 4 and all(map(_reaches_the_end, parts, self.shape)):
            first = [x.start or 0 for x in parts]
            if first[0] == first[1] == first[3] == 0 and first[2] < rows:
                rows = min(rows, -first[2]) if first[2] < 0 else rows - first[2]
                return LazyMask(self.pattern, batch, rows, keys, self.device)
        return self.dense()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise refusal("a model that edits its mask in place")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name.endswith("_"):
            raise refusal("a model that edits its mask in place")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and callable(args[0]):  # a checkpoint, as Dynamo calls it
            args = _closed_over(*args)
        return function(*built(args), **{name: built(x) for name, x in (kwargs or {}).items()})


def built(x: Any) -> Any:
    """With each lazy mask in it made a tensor."""
    if type(x) in (list, tuple):
        return type(x)([built(part) for part in x])
    return x.dense() if isinstance(x, LazyMask) else x


def _closed_over(body: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """The same call, with the lazy masks moved from the arguments into the function."""

    def closure(*given: Any, **named: Any) -> Any:
        pairs = zip(args, given, strict=True)
        return body(*[old if isinstance(old, LazyMask) else new for old, new in pairs], **named)

    return closure, *[None if isinstance(x, LazyMask) else x for x in args]


def _reaches_the_end(index: Any, size: int) -> bool:
    if not isinstance(index, slice) or index.step is not None or isinstance(index.start, Tensor):
        return False
    return index.stop is None or (not isinstance(index.stop, Tensor) and index.stop >= size)


def _moved(x: Any, device: torch.device) -> Any:
    if isinstance(x, tuple):
        return type(x)(*[_moved(part, device) for part in x])
    return x.to(device) if isinstance(x, Tensor) else x


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda *operands: getattr(Tensor, name)(*built(operands))


for _name in _OPERATORS:
    setattr(LazyMask, f"__{_name}__", _operator(f"__{_name}__"))
