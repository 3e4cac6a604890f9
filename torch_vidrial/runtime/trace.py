"""Runs a plan on traced tensors, and notes its allocations and launches."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_vidrial import jit
from torch_vidrial.jit.call import leaves, map_leaves, tensors_in
from torch_vidrial.runtime.symbols import Tape, guarded, value_of
from torch_vidrial.runtime.traced_tensor import Allocation, TracedTensor

# These may touch no data. They run on meta tensors, and the trace then holds for those sizes alone.
_ON_LAYOUTS = {
    *("T", "__getitem__", "__len__", "chunk", "contiguous", "empty_like", "flatten", "movedim"),
    *("is_contiguous", "narrow", "nbytes", "permute", "reshape", "select", "squeeze", "t", "to"),
    *("unflatten", "unsqueeze", "view", "view_as"),
}


class NotRepeatable(Exception):
    """The call does more than allocate and launch."""


class Trace(TorchFunctionMode):
    def __init__(self, inputs: tuple[Any, ...], any_sizes: bool) -> None:
        """The tape's inputs are in the order of csrc/launcher/signature.h."""
        super().__init__()
        tensors = tensors_in(leaves(inputs))
        self.tape = Tape([n for x in tensors for n in (x.data_ptr(), *x.shape, *x.stride())])
        self.launches: list[tuple[jit.Launcher, Sequence[Any], Sequence[Any]]] = []
        # Those of the form `function(x, *numbers, out=y)` may follow the last launch.
        self.last_calls: list[tuple[Any, tuple[Any, ...], Tensor, Tensor]] = []
        self.device, symbols = tensors[0].device, iter(self.tape.inputs)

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
            return self.tape.apply(min if func is torch.sym_min else max, *args)
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        source, kwargs = next(iter(tensors_in(args)), None), dict(kwargs or {})
        into_traced = list(kwargs) == ["out"] and isinstance(kwargs["out"], TracedTensor)
        if into_traced and not tensors_in(leaves(args[1:])):
            self.last_calls.append((func, map_leaves(guarded, args[1:]), args[0], kwargs["out"]))
            return kwargs["out"]
        if source is not None and not (isinstance(source, TracedTensor) and name in _ON_LAYOUTS):
            raise NotRepeatable(name)
        if allocates := name.startswith("empty"):
            device = kwargs.get("device", "cpu" if source is None else source.device)
            if torch.device(device) not in (self.device, torch.device(self.device.type)):
                raise NotRepeatable(name)
            kwargs["device"] = "meta"
        args = map_leaves(_at_exact_sizes, args)
        found = func(*args, **{key: map_leaves(_at_exact_sizes, x) for key, x in kwargs.items()})

        def traced(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if allocates:
                allocation = Allocation(x.shape, x.stride(), x.dtype)
                return TracedTensor.of(self, allocation, 0, *allocation, self.device)
            if source is None or x.untyped_storage() is not args[0].untyped_storage():
                raise NotRepeatable(name)
            skipped = x.storage_offset() * x.element_size()
            return source.viewed(x.shape, x.stride(), skipped, x.dtype)

        return map_leaves(traced, found) if tensors_in(found) else found

    def launch(self, launcher: jit.Launcher, grid: Sequence[Any], arguments: Sequence[Any]) -> None:
        """Whatever the launcher would refuse is left to the plan in Python, which says why."""
        for x, parameter in zip(arguments, launcher.parameters, strict=True):
            ours = isinstance(x, TracedTensor) and x.device == self.device
            if (isinstance(x, Tensor) and not ours) or not parameter.takes(value_of(x)):
                raise NotRepeatable("an argument")
        if self.last_calls or not all(grid):
            raise NotRepeatable("the order of the launches, or an empty grid")
        self.launches.append((launcher, grid, arguments))


def _at_exact_sizes(x: Any) -> Any:
    if not isinstance(x, TracedTensor):
        return guarded(x)
    shape, strides = map_leaves(guarded, (x.shape, x.strides))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")
