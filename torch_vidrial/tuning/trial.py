"""One call of a kernel, on which configs can be tried without touching the caller's tensors."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torch_vidrial import jit
from torch_vidrial.jit import Runnable
from torch_vidrial.jit.call import first_tensor, leaves, map_leaves, tensors_in
from torch_vidrial.tuning.accuracy import Bound
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.guards import GuardedMemory
from torch_vidrial.tuning.tf32 import at_matmul_precision


def _map_tensors(f: Callable[[torch.Tensor], torch.Tensor], inputs: Sequence[Any]) -> Any:
    return map_leaves(lambda x: f(x) if isinstance(x, torch.Tensor) else x, inputs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _by_bounds(bounds: Sequence[Bound], effects: list[torch.Tensor]) -> str | None:
    for position, (bound, actual) in enumerate(zip(bounds, effects, strict=True)):
        if violation := bound.violation(actual):
            return f"output {position} is wrong: {violation}"
    return None


def _by_own_check(
    check: Callable[..., str | None],
    exact: list[torch.Tensor],
    inputs: Sequence[Any],
    effects: list[torch.Tensor],
) -> str | None:
    try:
        reason = check(effects, exact, *inputs)
    except AssertionError as error:
        reason = str(error) or "an assertion failed"
    # A check that returns False for a wrong result must not pass for one that found nothing.
    if reason is not None and not isinstance(reason, str):
        raise TypeError(f"a kernel's check must return a reason or None, not {reason!r}")
    return reason and f"its check says: {reason}"


class Trial:
    def __init__(self, kernel: Definition, inputs: Sequence[Any]) -> None:
        inputs = kernel.with_defaults(inputs)
        self.kernel, self._inputs = kernel, _map_tensors(torch.Tensor.detach, inputs)
        self.device = first_tensor(self._inputs).get_device()
        if not jit.on_gpu(first_tensor(self._inputs)):
            raise ValueError(
                f"configs of {kernel.name} can be tried only on CUDA tensors, or in tv.emulate"
            )
        self.gpu = jit.target_of(self.device)
        self._scratch_inputs = _map_tensors(GuardedMemory().copy_of, self._inputs)
        self.call = kernel.plan(*self._scratch_inputs)
        if self.call.spec is None or not kernel.covers(self.gpu):
            reason = self.call.unsupported or f"it launches no kernel on {self.gpu.model}"
            raise ValueError(f"this call of {kernel.name} has no configs to try: {reason}")
        if gap := kernel.unsupported_on(self.gpu):
            raise ValueError(f"configs of {kernel.name} cannot be tried here: {gap}")

        def run_reference(convert: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
            copies = _map_tensors(convert, self._inputs)
            return self._effects(kernel.reference(*copies), copies)

        exact = run_reference(_widened)
        if kernel.check:
            self._violation = functools.partial(_by_own_check, kernel.check, exact, self._inputs)
            return
        scale = kernel.scale_of(self._inputs)
        effects = self._effects(self.call.result, self._scratch_inputs)
        with at_matmul_precision():
            plains = run_reference(torch.clone)
        bounds = [
            Bound(wide, plain, actual.dtype, scale)
            for wide, plain, actual in zip(exact, plains, effects, strict=True)
        ]
        self._violation = functools.partial(_by_bounds, bounds)

    def _effects(self, result: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
        checked = tensors_in(result)[: self.kernel.checked_results]
        return checked + tensors_in(leaves(self.kernel.named(self.kernel.mutates, inputs)))

    def fault(
        self, runner: Runnable, watch: AbstractContextManager[None] | None = None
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
        return self._violation(effects)

    def workload(self, runner: Runnable) -> Callable[[], object]:
        return lambda: runner(self.call, self.device)

    def peer_workload(self, peer: Callable[..., Any]) -> Callable[[], object]:
        return lambda: peer(*self._scratch_inputs)
