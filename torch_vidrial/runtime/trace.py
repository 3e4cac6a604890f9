"""Runs a plan on traced tensors, and writes down what the launcher needs to repeat it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_vidrial import _launcher, _torch_compat, jit
from torch_vidrial.jit.call import leaves, map_leaves, tensors_in
from torch_vidrial.runtime.symbols import Tape, guarded, value_of
from torch_vidrial.runtime.traced_tensor import Allocation, TracedTensor

Finish = Callable[[Any, Any], Any] | None  # as in csrc/launcher/replays.h

_ALIGNMENT = 512  # as that of PyTorch's allocator
# These may touch no data. They run on meta tensors, and the trace then holds for those sizes alone.
_ON_LAYOUTS = [
    "T",
    "__getitem__",
    "__len__",
    "chunk",
    "contiguous",
    "empty_like",
    "flatten",
    "is_contiguous",
    "movedim",
    "narrow",
    "nbytes",
    "ndim",
    "permute",
    "reshape",
    "select",
    "size",
    "squeeze",
    "t",
    "to",
    "unflatten",
    "unsqueeze",
    "view",
    "view_as",
]


class NotRepeatable(Exception):
    """The call does more than allocate and launch."""


class Trace(TorchFunctionMode):
    def __init__(self, inputs: tuple[Any, ...], any_sizes: bool) -> None:
        """The tape's inputs are in the order of csrc/launcher/signature.h."""
        super().__init__()
        tensors = tensors_in(leaves(inputs))
        self._tape = Tape([n for x in tensors for n in (x.data_ptr(), *x.shape, *x.stride())])
        self._launches: list[tuple[jit.Launcher, Sequence[Any], Sequence[Any]]] = []
        self._device, symbols = tensors[0].device, iter(self._tape.inputs)

        def traced(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            address, *layout = itertools.islice(symbols, 1 + 2 * x.dim())
            layout = layout if any_sizes else list(map(guarded, layout))
            shape, strides = layout[: x.dim()], layout[x.dim() :]
            return TracedTensor.of(self, None, address, shape, strides, x.dtype, x.device)

        self.inputs = map_leaves(traced, inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sym_min, torch.sym_max):
            return self._tape.apply(min if func is torch.sym_min else max, *args)
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        source, kwargs = next(iter(tensors_in(args)), None), dict(kwargs or {})
        if source is not None and not (isinstance(source, TracedTensor) and name in _ON_LAYOUTS):
            raise NotRepeatable(name)
        if allocates := name.startswith("empty"):
            device = kwargs.get("device", "cpu" if source is None else source.device)
            if torch.device(device) not in (self._device, torch.device(self._device.type)):
                raise NotRepeatable(name)
            kwargs["device"] = "meta"
        args = map_leaves(_at_exact_sizes, args)
        found = func(*args, **{key: map_leaves(_at_exact_sizes, x) for key, x in kwargs.items()})

        def traced(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if allocates:
                allocation = Allocation(x.shape, x.stride(), x.dtype)
                return TracedTensor.of(self, allocation, 0, *allocation, self._device)
            if source is None or x.untyped_storage() is not args[0].untyped_storage():
                raise NotRepeatable(name)
            skipped = x.storage_offset() * x.element_size()
            return source.viewed(x.shape, x.stride(), skipped, x.dtype)

        return map_leaves(traced, found) if tensors_in(found) else found

    def launch(self, launcher: jit.Launcher, grid: Sequence[Any], arguments: Sequence[Any]) -> None:
        """Whatever the launcher would refuse is left to the plan in Python, which says why."""
        for x, parameter in zip(arguments, launcher.parameters, strict=True):
            ours = isinstance(x, TracedTensor) and x.device == self._device
            if (isinstance(x, Tensor) and not ours) or not parameter.takes(value_of(x)):
                raise NotRepeatable("an argument")
        if not all(grid):
            raise NotRepeatable("an empty grid")
        self._launches.append((launcher, grid, arguments))

    def replay(self, result: Any, finish: Finish) -> _launcher.Replay:
        container = type(result) if type(result) in (list, tuple) else None
        returned = list(result) if container else [result]
        results = [x for x in returned if x is not None]
        if not all(isinstance(x, TracedTensor) and x.allocation for x in results):
            raise NotRepeatable("a result")
        allocations = [x.allocation for x in results]
        starts = {id(allocation): (number, 0) for number, allocation in enumerate(allocations)}
        if len(starts) < len(results) or any(x.dtype != x.allocation.dtype for x in results):
            raise NotRepeatable("a result")
        # All others share one allocation, for each takes the host a microsecond or two.
        scratch: Any = 0
        for x in (x for _, _, arguments in self._launches for x in arguments):
            if isinstance(x, TracedTensor) and (own := x.allocation) and id(own) not in starts:
                starts[id(own)] = len(results), scratch
                last = sum((n - 1) * step for n, step in zip(own.shape, own.strides, strict=True))
                scratch += (
                    torch.sym_max(last, 0) * own.dtype.itemsize // _ALIGNMENT + 1
                ) * _ALIGNMENT
        if len(starts) > len(results):
            allocations.append(Allocation((scratch,), (1,), torch.uint8))

        def argument(x: Any) -> _launcher.Argument | None:
            if not isinstance(x, TracedTensor):
                return x if x is None else _launcher.Argument(self._tape.place_of(x), 0, 0, [], [])
            number, start = starts[id(x.allocation)] if x.allocation else (-1, 0)
            layout = x.element_size(), self._places(x.shape), self._places(x.strides)
            return _launcher.Argument(self._tape.place_of(start + x.start), number, *layout)

        def as_result(x: TracedTensor | None) -> _launcher.Argument | None:
            if x is None or x.allocation is None:
                return None
            whole = x.shape is x.allocation.shape
            start = -1 if whole else self._tape.place_of(x.start // x.element_size())
            layout = 0, self._places(x.shape), self._places(x.strides)
            return _launcher.Argument(start, starts[id(x.allocation)][0], *layout)

        launches = [
            _launcher.Launch(launcher.kernel, self._places(grid), list(map(argument, arguments)))
            for launcher, grid, arguments in self._launches
        ]
        layouts = [(self._places(x.shape), self._places(x.strides), x.dtype) for x in allocations]
        returned = list(map(as_result, returned))
        on_cuda = self._device.type == "cuda"
        allocate = _torch_compat.empty_strided_cuda if on_cuda else _torch_compat.empty_strided_cpu
        tape = list(self._tape.instructions)
        return _launcher.Replay(tape, launches, layouts, allocate, returned, container, finish)

    def refusal(self) -> _launcher.Replay:
        """Says that every call that passes the guards so far must be planned in Python."""
        return _launcher.Replay(list(self._tape.instructions), [], [], None, [], None, None)

    def _places(self, numbers: Sequence[Any]) -> list[int]:
        return [self._tape.place_of(x) for x in numbers]


def _at_exact_sizes(x: Any) -> Any:
    if not isinstance(x, TracedTensor):
        return guarded(x)
    shape, strides = map_leaves(guarded, (x.shape, x.strides))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")


def traced(
    function: Callable[[Any], Any], inputs: tuple[Any, ...], finish: Finish
) -> _launcher.Replay:
    """A plan that fails on symbols, as by hashing a size, is traced at its exact sizes instead."""
    for any_sizes in (True, False):
        trace = Trace(inputs, any_sizes)
        try:
            with trace:
                return trace.replay(function(trace.inputs), finish)
        except NotRepeatable:
            break
        except jit.CompileError:
            raise
        except Exception:  # if the call is at fault, its plan in Python raises this again
            continue
    return trace.refusal()
