"""A kernel: how something is computed. It plans a call, chooses a config and launches it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch_vidrial import jit
from torch_vidrial.jit import ahead
from torch_vidrial.jit.call import Call, first_tensor
from torch_vidrial.runtime import fallback, replay
from torch_vidrial.runtime.symbols import guarded
from torch_vidrial.runtime.trace import NotRepeatable
from torch_vidrial.runtime.traced_tensor import TracedTensor
from torch_vidrial.tuning import autotune, selection
from torch_vidrial.tuning.definition import Definition


class Kernel:
    """`tv.kernel` makes one. This base class knows nothing of autograd or of the dispatcher."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self.__doc__ = definition, definition.plan.__doc__
        self._run = (
            replay.Replayed(self.plan_and_run) if definition.repeatable else self.plan_and_run
        )
        self._candidates: dict[Any, list[selection.Choice]] = {}  # by bucket
        self._runners: dict[Any, jit.Runnable] = {}
        self._started: set[tuple[Any, int]] = set()
        self._unsupported_on = functools.cache(definition.unsupported_on)

    def __call__(self, *inputs: Any) -> Any:
        return self._run(inputs)

    def run_with(self, tuning: Any, *inputs: Any) -> Any:
        """Runs one config on a GPU or in the emulator, outside the dispatcher and autograd."""
        call, first = self.definition.plan(*inputs), first_tensor(inputs)
        device = first.get_device()
        elsewhere = self.device_gap(device) if jit.on_gpu(first) else "its inputs are not on a GPU"
        if reason := call.unsupported or elsewhere:
            raise ValueError(f"{self.definition.name} cannot run this call: {reason}")
        if call.spec is None:
            return call.result
        return self._runner(call, tuning, jit.target_of(device), inputs)(call, device)

    def device_gap(self, device: int) -> str | None:
        """Why the GPU of a tensor's `get_device()` is unsupported, if it is."""
        return self._unsupported_on(jit.target_of(device))

    def start_compiling(self, spec: Any, device: int, *inputs: Any) -> None:
        """On spare cores, for a launch that other kernels precede. `inputs` go to `likely_next`."""
        if device >= 0 and (spec, device) not in self._started:
            self._started.add((spec, device))
            if not self.device_gap(device):
                gpu = jit.target_of(device)
                ahead.start(self._programs(spec, gpu), self._guesses(spec, gpu, inputs))

    def plan_and_run(self, inputs: tuple[Any, ...]) -> Any:
        kernel, first = self.definition, first_tensor(inputs)
        call, device = kernel.plan(*inputs), first.get_device()
        if not jit.on_gpu(first):
            values = kernel.reference(*kernel.with_defaults(inputs))
            return fallback.filled(kernel.name, call.result, values)
        if reason := call.unsupported or self.device_gap(device):
            if isinstance(first, TracedTensor):
                raise NotRepeatable(reason)
            fallback.announce(kernel.name, reason)
            values = (kernel.fallback or kernel.reference)(*kernel.with_defaults(inputs))
            return fallback.filled(kernel.name, call.result, values)
        if isinstance(first, TracedTensor):
            self._trace_launch(call, first, inputs)
        elif call.spec is not None:
            if autotune.sessions and autotune.sessions[-1].tune(kernel, inputs, call, device):
                self._candidates.clear()
                replay.forget_all()
            self._choose(call, device, inputs)(call, device)
        return call.result

    def _trace_launch(self, call: Call[Any], first: TracedTensor, inputs: tuple[Any, ...]) -> None:
        if call.spec is None:  # perhaps only because it takes symbols for torch.compile's
            raise ValueError("nothing is launched")
        call.spec = dataclasses.replace(call.spec, **{n: guarded(x) for n, x in _fields(call.spec)})
        if not self.definition.repeats(call.spec):
            raise NotRepeatable(self.definition.name)
        device = first.get_device()
        runner = self._choose(call, device, inputs)
        assert isinstance(runner, jit.Runner)  # no other body is repeatable
        first.trace.launch(runner.launcher, runner.grid_of(call, device), call.arguments)

    def _choose(self, call: Call[Any], device: int, inputs: tuple[Any, ...]) -> jit.Runnable:
        kernel, gpu = self.definition, jit.target_of(device)
        bucket = (gpu, call.spec, *call.bucket().values())
        if (choices := self._candidates.get(bucket)) is None:
            choices = self._candidates[bucket] = selection.candidates(kernel, call, gpu)
        tuning = selection.best_fit(kernel, call, gpu, choices).tuning
        return self._runner(call, tuning, gpu, inputs)

    def _runner(
        self, call: Call[Any], tuning: Any, gpu: jit.Target, inputs: tuple[Any, ...]
    ) -> jit.Runnable:
        if (runner := self._runners.get(key := (call.spec, tuning, gpu))) is None:
            body, guesses = self.definition.implementation, self._guesses(call.spec, gpu, inputs)
            runner = self._runners[key] = body.build(call, tuning, gpu, guesses)
        return runner

    def _guesses(
        self, spec: Any, gpu: jit.Target, inputs: tuple[Any, ...]
    ) -> Iterator[jit.Program]:
        """Every config of the likely kernels, and those that other sizes would give this Spec."""
        likely = dict.fromkeys([*self.definition.likely_next(spec, *inputs), (self, spec)])
        for kernel, its_spec in likely:
            if kernel.definition.has_config(its_spec, gpu):
                yield from kernel._programs(its_spec, gpu)

    def _programs(self, spec: Any, gpu: jit.Target) -> Iterator[jit.Program]:
        tunings = selection.reachable(self.definition, spec, gpu)
        yield from self.definition.implementation.programs(spec, tunings, gpu)


def _fields(spec: Any) -> list[tuple[str, Any]]:
    return [(f.name, getattr(spec, f.name)) for f in dataclasses.fields(spec) if f.init]
