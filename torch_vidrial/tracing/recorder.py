"""Runs a user's function on symbols, which only note what is done to them.

That takes microseconds, so it happens at every call, and no change to a closure, a global or a
module's attribute can be missed. The steps are the key of the graph.
"""

import functools
import linecache
import numbers
import operator
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.fx.traceback
import torch.nn.functional as F
from torch import Tensor

from torch_vidrial import _torch_compat
from torch_vidrial.tracing import graph

# The numbers that these take are run-time arguments, so a new window or offset compiles nothing.
_TAKE_NUMBERS = {
    *("add", "sub", "truediv", "eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill"),
    *("clamp", "clip", "clamp_min", "clamp_max"),
}
# A constant integer makes these far cheaper, so only torch.compile's dynamic ones are arguments.
_PREFER_CONSTANTS = {"mul", "div", "floordiv", "floor_divide", "mod", "remainder"}
_LIBRARIES = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep
_LINE = re.compile(r'File "(.*)", line (\d+)')
_OPTIONS = str, torch.dtype, torch.device, torch.layout, torch.memory_format
_MOST_DIMENSIONS = 5

# A function with its arguments and keywords, or the name of a source with its facts. An argument is
# the number of an earlier step, or a type with a value.
Step = tuple[Any, ...]


class TraceError(ValueError):
    """A function has no form as a kernel."""


def users_line() -> tuple[str, int]:
    if stack := torch.fx.traceback.get_current_meta().get("stack_trace"):  # from Dynamo's graph
        lines = [x for x in _LINE.findall(stack) if not x[0].startswith(_LIBRARIES)]
        if lines:
            return lines[-1][0], int(lines[-1][1])
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def error_at(line: tuple[str, int], what: str, reason: str) -> TraceError:
    source = linecache.getline(*line).strip()
    return TraceError(f'{what} {reason}\n  File "{line[0]}", line {line[1]}\n    {source}')


def may_require_grad(x: Tensor) -> bool:
    """Under torch.vmap, a tensor does not tell."""
    return x.requires_grad or (_torch_compat.is_transform_wrapper(x) and x.is_floating_point())


class Recording:
    def __init__(self, what: str, inputs: str, device: torch.device) -> None:
        self.what, self.device = what, device
        self.steps: list[Step] = [("input", place, kind) for place, kind in enumerate(inputs)]
        self.lines = [("", 0)] * len(inputs)
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self._differentiated = "f" in inputs and torch.is_grad_enabled()

    def refuse(self, reason: str) -> NoReturn:
        raise error_at(users_line(), self.what, reason)

    def call(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if function is Tensor.__getitem__:
            return Subtensor(self, args[0], ())[args[1]]
        if function is F.embedding and (named["padding_idx"], named["max_norm"]) == (None, None):
            return Subtensor(self, args[1], ())[args[0]]
        name = function.__name__
        mutates = name[-1] == "_" != name[-2] and function not in (operator.and_, operator.or_)
        if mutates or named.get("inplace") or named.get("out") is not None:
            self.refuse(f"cannot call {name} in place")
        if self._differentiated and not torch.is_grad_enabled():
            self.refuse("cannot use no_grad or an autograd.Function: use .detach()")
        name = name.strip("_")
        lifted: tuple[type, ...] = (torch.SymInt, float) if name in _PREFER_CONSTANTS else ()
        lifted = (torch.SymInt, float, int) if name in _TAKE_NUMBERS else lifted
        keywords = tuple(
            (key, self._argument(x, lifted if key in ("min", "max", "other") else ()))
            for key, x in named.items()
        )
        operands = tuple([self._argument(x, lifted) for x in args])
        return Symbol(self, self._add(function, operands, keywords))

    def load(self, tensor: Tensor, indices: Sequence[Any]) -> int:
        if tensor.dtype not in graph.DTYPES.values() or tensor.dim() > _MOST_DIMENSIONS:
            self.refuse(f"cannot capture a tensor of {tensor.dtype} with {tensor.dim()} dimensions")
        places = tuple([self.step_of(x) for x in indices])
        needs_gradient = may_require_grad(tensor) and torch.is_grad_enabled()
        return self._add("load", self.capture(tensor), tensor.dtype, needs_gradient, places)

    def capture(self, tensor: Tensor, again: bool = False) -> int:
        for place, x in enumerate(self.tensors):
            if x is tensor and not again:
                return place
        self.tensors.append(tensor)
        if len(self.tensors) > graph.MOST_TENSORS:
            self.refuse(f"captures more than {graph.MOST_TENSORS} tensors")
        return len(self.tensors) - 1

    def step_of(self, x: Any) -> int:
        """Of an index or a result."""
        found = self._argument(x, (torch.SymInt,))
        if isinstance(found, int):
            return found
        if found[0] not in (bool, int, float):
            self.refuse(f"needs a number or a scalar tensor here, not {x!r}")
        return self._add("constant", found)

    def _add(self, *step: Any) -> int:
        if len(self.steps) >= graph.MOST_NODES:
            self.refuse(f"has more than {graph.MOST_NODES} operations")
        self.steps.append(step)
        self.lines.append(users_line())
        return len(self.steps) - 1

    def _argument(self, x: Any, lifted: tuple[type, ...]) -> Any:
        if type(x) is Symbol:
            if x.recording is not self:
                self.refuse("uses a value that another call has left behind")
            return x.step
        if isinstance(x, Tensor) and x.numel() == 1:
            # As in PyTorch, a scalar on the CPU goes with any device.
            if not (x.is_cpu and self.device.type != "cpu" and not x.requires_grad):
                return self.load(x, [0] * x.dim())
            x = x.item()
        if isinstance(x, (bool, torch.SymBool)):
            return bool, bool(x)
        if isinstance(x, (int, torch.SymInt, numbers.Integral)):
            x = x if isinstance(x, torch.SymInt) and lifted else int(x)
            return self._integer(x) if type(x) in lifted else (int, x)
        if isinstance(x, (float, torch.SymFloat, numbers.Real)):
            return self._real(float(x)) if float in lifted else (float, repr(float(x)))
        if isinstance(x, Tensor | Subtensor):
            self.refuse(f"works on scalars: give each dimension of {tuple(x.shape)} an index")
        if isinstance(x, tuple | list):
            return tuple, tuple(self._argument(item, ()) for item in x)
        if x is None or isinstance(x, _OPTIONS):
            return object, x
        self.refuse(f"cannot compute with {x!r}")

    def _integer(self, x: Any) -> int:
        for kind, (least, most) in enumerate(graph.INTEGER_RANGES):
            if least <= x <= most:
                return self._number("integer", self.integers, x, kind)
        self.refuse(f"has the integer {x}, which takes more than 64 bits")

    def _real(self, x: float) -> int:
        return self._number("real", self.reals, x, 0)

    def _number(self, source: str, values: list[Any], x: Any, kind: int) -> int:
        if len(self.integers) + len(self.reals) == graph.MOST_NUMBERS:
            return self._add("constant", (float, repr(x)) if source == "real" else (int, int(x)))
        values.append(x)
        return self._add(source, len(values) - 1, kind)


class Subtensor:
    """A captured tensor with indices for its first dimensions."""

    def __init__(self, recording: Recording, tensor: Any, indices: tuple[Any, ...]) -> None:
        if not isinstance(tensor, Tensor):
            recording.refuse("can index only a captured tensor")
        self.recording, self._tensor, self._indices = recording, tensor, indices
        self.shape, self.dtype = tensor.shape[len(indices) :], tensor.dtype

    def __getitem__(self, index: Any) -> Any:
        recording, tensor = self.recording, self._tensor
        more = index if isinstance(index, tuple) else (index,)
        # Copies, for `i += 1` changes a symbol.
        indices = (
            *self._indices,
            *(Symbol(x.recording, x.step) if type(x) is Symbol else x for x in more),
        )
        if len(indices) > tensor.dim():
            recording.refuse(f"has too many indices for a tensor of shape {tuple(tensor.shape)}")
        if len(indices) < tensor.dim():
            return Subtensor(recording, tensor, indices)
        return Symbol(recording, recording.load(tensor, indices))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        return Symbol.__torch_function__(function, types, args, named)


class Symbol:
    """It stands for a scalar tensor, and has the operators and methods of one."""

    __slots__ = "recording", "step"
    __array_ufunc__ = None  # so that NumPy's scalars leave an operator to it
    shape, ndim = torch.Size(), 0

    def __init__(self, recording: Recording, step: int) -> None:
        self.recording, self.step = recording, step

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        flat = [
            y for x in (*args, *named.values()) for y in (x if type(x) in (tuple, list) else (x,))
        ]
        own = next(x for x in flat if isinstance(x, Symbol | Subtensor))
        return own.recording.call(function, args, named)

    @property
    def device(self) -> torch.device:
        return self.recording.device

    @property
    def dtype(self) -> torch.dtype:
        from torch_vidrial.tracing import translate

        return translate.dtype_of(self.recording, self.step)

    def __getattr__(self, name: str) -> Any:
        method = None if name.startswith("_") else getattr(Tensor, name)
        if method is None:
            raise AttributeError(name)
        if name in ("item", "tolist", "numpy") or not callable(method):
            self.recording.refuse(f"cannot use .{name}, for its values exist only in the kernel")
        return lambda *args, **named: self.recording.call(method, (self, *args), named)

    def _to_python(self) -> NoReturn:
        self.recording.refuse(
            "cannot turn a value into a Python one, as `if`, `and`, `or`, `min`, `max` and `math` "
            "do: use torch.where, &, | and torch's functions"
        )

    __bool__ = __index__ = __int__ = __float__ = _to_python


def _forward(function: Callable[..., Any], a: Symbol, *others: Any) -> Any:
    return a.recording.call(function, (a, *others), {})


def _reflected(function: Callable[..., Any], b: Symbol, a: Any) -> Any:
    return b.recording.call(function, (a, b), {})


def _in_place(function: Callable[..., Any], a: Symbol, b: Any) -> Symbol:
    a.step = _forward(function, a, b).type_as(a).step
    return a


def _define(name: str, form: Callable[..., Any], prefix: str = "") -> None:
    bound = functools.partial(form, getattr(operator, f"__{name}__"))
    setattr(Symbol, f"__{prefix}{name}__", lambda *operands: bound(*operands))


for _name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem"):
    _define(_name, _forward)
for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    _define(_name, _forward)
    _define(_name, _reflected, "r")
    _define(_name, _in_place, "i")
