"""One call of a kernel, on which configs can be tried without touching the caller's tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torch_vidrial import jit
from torch_vidrial.tuning.accuracy import Bound
from torch_vidrial.tuning.call import tensors_in
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.guards import GuardedMemory
from torch_vidrial.tuning.runner import Runner


def _map_tensors(f: Callable[[torch.Tensor], torch.Tensor], inputs: Sequence[Any]) -> list[Any]:
    return [f(x) if isinstance(x, torch.Tensor) else x for x in inputs]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


class Trial:
    def __init__(self, kernel: Definition, inputs: Sequence[Any]) -> None:
        inputs = kernel.with_defaults(inputs)
        self.kernel, self._inputs = kernel, _map_tensors(torch.Tensor.detach, inputs)
        self.device = tensors_in(self._inputs)[0].get_device()
        if self.device < 0:
            raise ValueError(f"configs of {kernel.name} can be tried only on CUDA tensors")
        self.gpu = jit.target_of(self.device)
        self._scratch_inputs = _map_tensors(GuardedMemory().copy_of, self._inputs)
        self.call = kernel.plan(*self._scratch_inputs)
        if self.call.spec is None or not kernel.covers(self.gpu):
            reason = self.call.unsupported or f"it launches no kernel on {self.gpu.model}"
            raise ValueError(f"this call of {kernel.name} has no configs to try: {reason}")

        def run_reference(convert: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
            copies = _map_tensors(convert, self._inputs)
            return self._effects(kernel.reference(*copies), copies)

        scale = kernel.scale_of(self._inputs)
        self._bounds = [
            Bound(exact, plain, actual.dtype, scale)
            for exact, plain, actual in zip(
                run_reference(_widened),
                run_reference(torch.clone),
                self._effects(self.call.result, self._scratch_inputs),
                strict=True,
            )
        ]

    def _effects(self, result: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
        checked = tensors_in(result)[: self.kernel.checked_results]
        return checked + tensors_in([inputs[i] for i in self.kernel.mutated_positions])

    def fault(
        self, runner: Runner, watch: AbstractContextManager[None] | None = None
    ) -> str | None:
        """What is wrong with this config's result, if anything. The launch runs inside `watch`."""
        memory = GuardedMemory()
        inputs = _map_tensors(memory.copy_of, self._inputs)
        with memory:
            call = self.kernel.plan(*inputs)
        with watch or nullcontext():
            effects = self._effects(runner(call, self.device), inputs)
        if not memory.intact():
            return "it wrote outside its tensors"
        for position, (bound, actual) in enumerate(zip(self._bounds, effects, strict=True)):
            if violation := bound.violation(actual):
                return f"output {position} is wrong: {violation}"
        return None

    def workload(self, runner: Runner) -> Callable[[], object]:
        return lambda: runner(self.call, self.device)

    def peer_workload(self, peer: Callable[..., Any]) -> Callable[[], object]:
        return lambda: peer(*self._scratch_inputs)
