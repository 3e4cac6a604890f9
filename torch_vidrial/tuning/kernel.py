"""`tv.kernel`: the door through which built-in kernels and users' kernels become ops."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_vidrial import fallback, jit
from torch_vidrial.jit import nvrtc
from torch_vidrial.tuning import autograd, autotune, registration, replay, selection, shortcut
from torch_vidrial.tuning.call import Call, tensors_in
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.runner import Runner

_MOST_SIZES_KEPT = 4096
_defined: dict[str, list["Kernel"]] = {}


class Kernel:
    """Calling it has the effect of calling `op`, the registered PyTorch operator."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._differentiate: Callable[..., Any] = self._differentiate_without_backward
        if definition.backward:
            self._differentiate = autograd.with_backward(definition, self)
        self._run: Callable[..., Any] = self._plan_and_run
        if definition.repeatable:
            self._run = replay.replayed(self._run)
        self.op = registration.register(definition, self._run, self._run_with_gradients)
        # Defining a name again, as a notebook does, destroys the op that earlier objects hold.
        for earlier in _defined.setdefault(definition.name, []):
            earlier.op, earlier._shortcut = self.op, shortcut.Shortcut([])
        _defined[definition.name].append(self)
        self._shortcut: shortcut.Shortcut = shortcut.Shortcut(self.op._schema.arguments)
        self.__doc__ = definition.plan.__doc__
        self._candidates: dict[Any, list[selection.Choice]] = {}  # by bucket
        self._chosen: dict[Any, Runner] = {}  # by sizes
        self._runner = functools.cache(self._compile)
        self._gap_on = functools.cache(self._find_gap)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        eager = not torch.compiler.is_compiling()
        if eager and not named and self._shortcut.applies(inputs):
            if not shortcut.needs_gradients(inputs):
                return self._run(*inputs)
            if not self.definition.backward:
                return self._run_with_gradients(*inputs)
        if not eager and self.definition.backward and shortcut.in_forward_mode():
            # Dynamo can trace the reference here, but not within the op.
            bound = inspect.signature(self.definition.plan).bind(*inputs, **named)
            bound.apply_defaults()
            return self.differentiate_in_pytorch(*bound.args)
        return self.op(*inputs, **named)

    def run_with(self, tuning: Any, *inputs: Any) -> Any:
        """Runs one config on a GPU or in the emulator, outside the dispatcher and autograd."""
        call, first = self.definition.plan(*inputs), tensors_in(inputs)[0]
        device = first.get_device()
        gap = self.device_gap(device) if jit.on_gpu(first) else "its inputs are not on a GPU"
        if reason := call.unsupported or gap:
            raise ValueError(f"{self.definition.name} cannot run this call: {reason}")
        if call.spec is None:
            return call.result
        return self._runner(call.spec, tuning, jit.target_of(device))(call, device)

    def device_gap(self, device: int) -> str | None:
        """Why it cannot run on the GPU of a tensor's `get_device()`, if so."""
        return (device >= 0 and fallback.toolchain_gap()) or self._gap_on(jit.target_of(device))

    def on_autograd(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates the function that takes over a call whose inputs require gradients."""
        self._differentiate = function
        return function

    def differentiate_in_pytorch(self, *inputs: Any) -> Any:
        """An op with no derivative of its own would silently give none, so PyTorch runs it."""
        kernel = self.definition
        call, first = kernel.plan(*inputs), tensors_in(inputs)[0]
        if not jit.on_gpu(first):
            return kernel.reference(*inputs)
        if shortcut.in_forward_mode():  # which PyTorch's fused kernels lack too
            fallback.announce(kernel.name, "it has no forward-mode derivative")
            return kernel.reference(*inputs)
        reason = call.unsupported or self.device_gap(first.get_device())
        fallback.announce(
            kernel.name, reason or "gradients are needed, and it has no backward kernel"
        )
        return (kernel.fallback or kernel.reference)(*inputs)

    def _differentiate_without_backward(self, *inputs: Any) -> Any:
        if autograd.in_backward_of_a_transform() and not self.definition.mutates:
            return self._with_backward_of_reference(*inputs)
        return self.differentiate_in_pytorch(*inputs)

    @functools.cached_property
    def _with_backward_of_reference(self) -> Callable[..., Any]:
        return autograd.with_backward_of_reference(self.definition, self)

    def _run_with_gradients(self, *inputs: Any) -> Any:
        run = self.differentiate_in_pytorch if shortcut.in_forward_mode() else self._differentiate
        return run(*self.definition.with_defaults(inputs))

    def _plan_and_run(self, *inputs: Any) -> Any:
        first = inputs[0] if isinstance(inputs[0], torch.Tensor) else tensors_in(inputs)[0]
        other, on_gpu = self.definition.instead, jit.on_gpu(first)
        if other and on_gpu and (result := other(*inputs)) is not None:
            return result
        call = self.definition.plan(*inputs)
        if not on_gpu:
            self._fill(call, self.definition.reference(*self.definition.with_defaults(inputs)))
        elif reason := call.unsupported or self.device_gap(device := first.get_device()):
            fallback.announce(self.definition.name, reason)
            instead = self.definition.fallback or self.definition.reference
            self._fill(call, instead(*self.definition.with_defaults(inputs)))
        elif call.spec is not None:
            self._launch(call, inputs, device)
        for position in self.definition.mutated_positions:
            torch.autograd.graph.increment_version(
                tensors_in(self.definition.with_defaults(inputs)[position])
            )
        return call.result

    def _launch(self, call: Call[Any], inputs: tuple[Any, ...], device: int) -> None:
        if autotune.sessions and autotune.sessions[-1].meet(self.definition, inputs, call, device):
            self._candidates.clear()
            self._chosen.clear()
            replay.forget_all()
        gpu = jit.target_of(device)
        runner = self._chosen.get((gpu, call.spec, *call.sizes.values())) or self._choose(call, gpu)
        recording, repeatable = replay.this_thread.recording, self.definition.repeatable
        if recording and not (repeatable and repeatable(call.spec)):
            recording.spoil()
        runner(call, device, recording)

    def _choose(self, call: Call[Any], gpu: jit.Target) -> Runner:
        bucket = (gpu, call.spec, *call.bucket().values())
        choices = self._candidates.get(bucket) or selection.candidates(self.definition, call, gpu)
        self._candidates[bucket] = choices
        tuning = selection.first_that_suits(self.definition, call, gpu, choices).tuning
        if len(self._chosen) >= _MOST_SIZES_KEPT:
            self._chosen.clear()
        runner = self._runner(call.spec, tuning, gpu)
        self._chosen[(gpu, call.spec, *call.sizes.values())] = runner
        return runner

    def _fill(self, call: Call[Any], values: Any) -> None:
        # Copied into the planned result, whose strides the fake implementation has promised.
        for result, value in zip(tensors_in(call.result), tensors_in(values), strict=True):
            if result.shape != value.shape:
                raise RuntimeError(
                    f"the reference of {self.definition.name} gave the shape {tuple(value.shape)}, "
                    f"but its Call has {tuple(result.shape)}"
                )
            result.copy_(value)

    def _compile(self, spec: Any, tuning: Any, gpu: jit.Target) -> Runner:
        return Runner(jit.build(self.definition.template.program(gpu, spec, tuning)), tuning, gpu)

    def _find_gap(self, gpu: jit.Target) -> str | None:
        if not self.definition.covers(gpu):
            return f"it has no kernel for {gpu.model} ({gpu.arch})"
        if (gpu.real_capability or gpu.capability) not in nvrtc.capabilities():
            return f"this NVRTC does not know {gpu.arch}: pip install -U 'nvidia-cuda-nvrtc<14'"
        return None


def kernel(
    name: str, *, header: str | os.PathLike[str], **options: Any
) -> Callable[[Callable[..., Call[Any]]], Kernel]:
    """Makes a tuned PyTorch op from a CUDA header and the decorated function, which plans a call.

    `struct`, `tuning` and `reference` are required too. docs/kernels.md lists every option.
    """
    return lambda plan: Kernel(Definition(plan, name, Path(header).resolve(), **options))
