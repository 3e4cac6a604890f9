"""A @cute.jit function, which launches CuTe DSL kernels, as a body."""

import importlib.util
import inspect
import threading
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import cute
from cutlass.base_dsl.common import DSLBaseError

from torch_vidrial._launcher import LaunchError
from torch_vidrial.jit.bodies.python import PythonBody
from torch_vidrial.jit.call import Call
from torch_vidrial.jit.program import Program
from torch_vidrial.jit.target import Target

_ALIGNMENT = 16  # bytes: the widest load, and what TMA needs
_DTYPES = {
    torch.bool: cutlass.Boolean,
    torch.uint8: cutlass.Uint8,
    torch.int8: cutlass.Int8,
    torch.int16: cutlass.Int16,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: cutlass.Float32,
    torch.float64: cutlass.Float64,
}
# The annotations that hold a number without wrapping it. The first is the default.
_NUMBERS = {
    "a bool": (cutlass.Boolean,),
    "an int": (cutlass.Int32, cutlass.Int64),
    "a 64-bit int": (cutlass.Int64,),
    "a float": (cutlass.Float32, cutlass.Float64),
}
_tracing = threading.Lock()  # the DSL has one tracer


class _TensorType(NamedTuple):
    """All that a compiled function assumes of a tensor. Sizes and other strides are data."""

    dtype: torch.dtype
    unit_strides: tuple[bool, ...]
    aligned: bool  # its address and its other strides
    large: bool  # a size needs 64 bits

    @staticmethod
    def of(x: torch.Tensor) -> "_TensorType":
        strides, item = x.stride(), x.element_size()
        aligned = not (
            x.data_ptr() % _ALIGNMENT or any(n * item % _ALIGNMENT for n in strides if n != 1)
        )
        large = max(x.shape, default=0) >= 2**31
        return _TensorType(x.dtype, tuple(n == 1 for n in strides), aligned, large)

    def fake(self) -> Any:
        item = self.dtype.itemsize
        alignment = _ALIGNMENT if self.aligned else item
        shape = [cute.sym_int(64 if self.large else 32) for _ in self.unit_strides]
        strides = [
            1 if unit else cute.sym_int64(divisibility=alignment // item)
            for unit in self.unit_strides
        ]
        return cute.runtime.make_fake_tensor(
            _DTYPES[self.dtype], tuple(shape), tuple(strides), assumed_align=alignment
        )


def _type_of(x: Any) -> _TensorType | str | None:
    if isinstance(x, torch.Tensor):
        return _TensorType.of(x)
    if type(x) is int:
        return "an int" if -(2**31) <= x < 2**31 else "a 64-bit int"
    return None if x is None else f"a {type(x).__name__}"


class CuteBody(PythonBody):
    language, compiles_in_threads = "the CuTe DSL", False

    def __init__(self, name: str, function: Any) -> None:
        super().__init__(name, function)
        self.parameters = inspect.signature(function, eval_str=True).parameters
        if "stream" not in self.parameters:
            raise TypeError(
                f"the body of {name} must be a @cute.jit function with a parameter `stream`, "
                "on which it launches its kernels"
            )
        if importlib.util.find_spec("tvm_ffi") is None:
            raise ImportError(f'{name} needs apache-tvm-ffi: pip install "torch_vidrial[cute]"')

    def unsupported_reason(self, gpu: Target) -> str | None:
        return "tv.emulate cannot run a body in the CuTe DSL" if gpu.emulated else None

    def is_constexpr(self, name: str) -> bool:
        annotation = self.parameters[name].annotation
        return cutlass.Constexpr in (annotation, typing.get_origin(annotation))

    def fake_argument(self, name: str, kind: _TensorType | str | None) -> Any:
        label, annotation = f"the argument {name} of {self.name}", self.parameters[name].annotation
        if self.is_constexpr(name):  # later calls would get the first one's value
            raise TypeError(f"{label} is a Constexpr: make it a field of the Spec")
        if isinstance(kind, _TensorType):
            if kind.dtype not in _DTYPES:
                raise TypeError(f"{label} is {kind.dtype}, which the CuTe DSL lacks")
            return kind.fake()
        if kind is None:
            return None
        if kind not in _NUMBERS:
            raise TypeError(f"{label} is {kind}: pass a tensor, a number or None")
        fitting = _NUMBERS[kind]
        if annotation not in (*fitting, inspect.Parameter.empty):
            names = " or ".join(x.__name__ for x in fitting)
            raise TypeError(f"{label} is {kind}, so its annotation must be {names}")
        return (annotation if annotation in fitting else fitting[0])(0)

    def build(
        self, call: Call[Any], tuning: Any, gpu: Target, guesses: Iterable[Program] = ()
    ) -> "CuteRunner":
        return CuteRunner(self, call, tuning, gpu)


class CuteRunner:
    """It compiles once for each list of argument types, and calls through TVM FFI."""

    def __init__(self, body: CuteBody, call: Call[Any], tuning: Any, gpu: Target) -> None:
        self._body, self._tuning, self._gpu = body, tuning, gpu
        self.slowdowns: list[str] = []  # the DSL does not tell
        self._compiled: dict[tuple[Any, ...], Callable[..., None]] = {}
        self._function_for(call)

    def __call__(self, call: Call[Any], device: int) -> Any:
        self._body.check_device(call, device)
        if all(grid := call.grid_of(self._tuning, self._gpu)):
            function = self._function_for(call)
            try:
                with torch.cuda.device(device):
                    function(*call.arguments, *[grid] * ("grid" in self._body.parameters))
            except (DSLBaseError, RuntimeError) as error:
                reason = self._body.summary_of(error)
                raise LaunchError(f"could not launch {self._body.name}: {reason}") from error
        return call.result

    def _function_for(self, call: Call[Any]) -> Callable[..., None]:
        types = tuple(map(_type_of, call.arguments))
        if (function := self._compiled.get(types)) is None:
            function = self._compiled[types] = self._compile(call, types)
        return function

    def _compile(self, call: Call[Any], types: tuple[Any, ...]) -> Callable[..., None]:
        body = self._body
        given = {n: _DTYPES.get(x, x) for n, x in body.fields_for(call.spec, self._tuning).items()}
        given["stream"] = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
        if "grid" in body.parameters:
            given["grid"] = (cutlass.Int32(1),) * 3
        names = body.check_arguments(call, given)
        for name in body.parameters:
            if name not in (*names, "grid", "stream") and not body.is_constexpr(name):
                raise TypeError(f"the body of {body.name} must take {name} as a Constexpr")
        fakes = [body.fake_argument(name, kind) for name, kind in zip(names, types, strict=True)]
        options = f"--enable-tvm-ffi --gpu-arch {self._gpu.arch}"
        with _tracing, body.compiling(call.spec, self._tuning):
            return cute.compile(body.function, *fakes, **given, options=options)
