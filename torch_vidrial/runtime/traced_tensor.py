"""A tensor with no memory, whose sizes and strides are symbols. It has the views that plans use."""

# mypy: disable-error-code="override, assignment"

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Allocation(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype


class TracedTensor(Tensor):
    """Any other method goes to the trace, which is a TorchFunctionMode."""

    shape: tuple[Any, ...] = ()
    strides: tuple[Any, ...]
    dtype: Any = None  # these hide the properties of Tensor
    device: Any = None
    is_cuda = is_cpu = False
    allocation: Allocation | None  # of which it is a view, unless it is one of an input
    start: Any  # in bytes from the allocation's, or else an address
    trace: Any

    @staticmethod
    def of(
        trace: Any, allocation: Allocation | None, start: Any, shape: Sequence[Any],
        strides: Sequence[Any], dtype: torch.dtype, device: torch.device,
    ) -> "TracedTensor":  # fmt: skip
        x = TracedTensor()
        x.trace, x.allocation, x.start = trace, allocation, start
        x.shape, x.strides, x.dtype = tuple(shape), tuple(strides), dtype
        x.device, x.is_cuda, x.is_cpu = device, device.type == "cuda", device.type == "cpu"
        return x

    def viewed(
        self, shape: Sequence[Any], strides: Sequence[Any], skipped: Any = 0, dtype: Any = None
    ) -> "TracedTensor":
        start, dtype = self.start + skipped, dtype or self.dtype
        return self.of(self.trace, self.allocation, start, shape, strides, dtype, self.device)

    def new_empty_strided(self, shape: Any, strides: Any, *, dtype: Any = None) -> "TracedTensor":
        allocation = Allocation(tuple(shape), tuple(strides), dtype or self.dtype)
        return self.of(self.trace, allocation, 0, *allocation, self.device)

    def new_empty(self, *shape: Any, dtype: Any = None) -> "TracedTensor":
        shape, strides = _sizes(shape), [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * torch.sym_max(size, 1))
        return self.new_empty_strided(shape, strides[: len(shape)], dtype=dtype)

    def dim(self) -> int:
        return len(self.shape)

    ndim = property(dim)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def get_device(self) -> int:
        return self.device.index if self.is_cuda else -1

    def data_ptr(self) -> Any:
        return self.start if self.allocation is None else super().data_ptr()

    def detach(self) -> Tensor:
        return self

    def float(self) -> Tensor:
        return self if self.dtype == torch.float32 else super().float()

    def view(self, *to: Any) -> Tensor:
        if isinstance(to[0], torch.dtype) and to[0].itemsize == self.element_size():
            return self.viewed(self.shape, self.strides, dtype=to[0])
        return super().view(*to)

    def transpose(self, first: int, second: int) -> Tensor:
        order = list(range(self.dim()))
        order[first], order[second] = order[second], order[first]
        return self.viewed([self.shape[d] for d in order], [self.strides[d] for d in order])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def expand(self, *shape: Any) -> Tensor:
        shape = _sizes(shape)
        new = len(shape) - self.dim()
        dims = [(size, 0) for size in shape[:new]]
        for want, size, stride in zip(shape[new:], self.shape, self.strides, strict=True):
            if want in (size, -1):
                dims.append((size, stride))
            elif size == 1:
                dims.append((want, 0))
            else:
                raise ValueError("these sizes do not broadcast")
        return self.viewed(*zip(*dims, strict=True))

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Tensor:
        if len(sizes) != 2 or min(dim, *sizes) < 0 or math.prod(sizes) != self.shape[dim]:
            return super().unflatten(dim, sizes)
        shape, strides = list(self.shape), list(self.strides)
        shape[dim : dim + 1], strides[dim : dim + 1] = (
            sizes,
            (strides[dim] * sizes[1], strides[dim]),
        )
        return self.viewed(shape, strides)

    def __getitem__(self, index: Any) -> Tensor:
        """`x[None]`, `x[..., :stop]` and `x[:, :, i]`, for a stop or an i within the size."""
        shape, strides = self.shape, self.strides
        match index if index is None or type(index) is tuple else ():
            case None:
                return self.viewed((1, *shape), (self.numel(), *strides))
            case (dots, slice(start=None, stop=stop, step=None)) if dots is ...:
                if stop is not None and 0 <= stop <= shape[-1]:
                    return self.viewed((*shape[:-1], stop), strides)
            case (slice(start=None, stop=None, step=None) as whole, second, i) if second == whole:
                if type(i) is int and 0 <= i < shape[2]:
                    skipped = i * strides[2] * self.element_size()
                    return self.viewed(shape[:2] + shape[3:], strides[:2] + strides[3:], skipped)
        return super().__getitem__(index)

    def as_strided(self, shape: Any, strides: Any) -> Tensor:
        return self.viewed(shape, strides)


def _sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given
