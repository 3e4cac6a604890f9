"""A @triton.jit kernel as a body."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError, OutOfResources
from triton.runtime.interpreter import InterpretedFunction

from torch_vidrial._launcher import LaunchError
from torch_vidrial.emulator.reports import EmulatorError
from torch_vidrial.jit.bodies.python import PythonBody
from torch_vidrial.jit.call import Call, leaves, tensors_in
from torch_vidrial.jit.program import Program
from torch_vidrial.jit.target import Target

_LAUNCH_OPTIONS = "num_warps", "num_stages", "num_ctas", "maxnreg"
_DTYPES = {
    torch.bool: tl.int1,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
}


def _constant(x: Any) -> Any:
    if not isinstance(x, torch.dtype):
        return x
    return _DTYPES[x] if x in _DTYPES else getattr(tl, str(x).removeprefix("torch."))


class TritonBody(PythonBody):
    language, compiles_in_threads = "Triton", True

    def __init__(self, name: str, function: Any) -> None:
        if not isinstance(function, triton.JITFunction | InterpretedFunction):
            raise TypeError(
                f"the body of {name} must be the @triton.jit function itself: its Tuning takes "
                "the place of @triton.autotune, and its Spec that of @triton.heuristics"
            )
        super().__init__(name, function)
        self.interpreted = isinstance(function, InterpretedFunction)

    def unsupported_reason(self, gpu: Target) -> str | None:
        if gpu.emulated and not self.interpreted:
            return "tv.emulate runs a Triton body only if Python starts with TRITON_INTERPRET=1"
        if self.interpreted and not gpu.emulated:  # which could be neither captured nor timed
            return "with TRITON_INTERPRET=1, a Triton body runs only within tv.emulate"
        return None

    def build(
        self, call: Call[Any], tuning: Any, gpu: Target, guesses: Iterable[Program] = ()
    ) -> "TritonRunner":
        return TritonRunner(self, call, tuning, gpu)


class TritonRunner:
    """Triton compiles again for arguments of other dtypes or alignments, by its own rules."""

    def __init__(self, body: TritonBody, call: Call[Any], tuning: Any, gpu: Target) -> None:
        self._body, self._tuning, self._gpu = body, tuning, gpu
        fields = body.fields_for(call.spec, tuning, _LAUNCH_OPTIONS)
        body.check_arguments(call, fields)
        self._fields = {name: _constant(x) for name, x in fields.items()}
        device = max((x.get_device() for x in tensors_in(leaves(call.arguments))), default=-1)
        with body.compiling(call.spec, tuning), torch.cuda.device(device):
            self._compiled = body.function.warmup(*call.arguments, grid=(1,), **self._fields)

    @property
    def slowdowns(self) -> list[str]:
        words = getattr(self._compiled, "n_spills", 0)
        return [f"{4 * words} bytes of local memory"] if words else []

    def __call__(self, call: Call[Any], device: int) -> Any:
        self._body.check_device(call, device)
        if all(grid := call.grid_of(self._tuning, self._gpu)):
            try:
                with torch.cuda.device(device):
                    self._body.function[grid](*call.arguments, **self._fields)
            except InterpreterError as error:
                raise EmulatorError(f"{self._body.name} failed: {error}") from error
            except (OutOfResources, RuntimeError) as error:
                raise LaunchError(f"could not launch {self._body.name}: {error}") from error
        return call.result
