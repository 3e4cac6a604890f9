"""`tv.kernel`: the short form of an op with one kernel, and the maker of every kernel."""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from torch_vidrial.jit.call import Call
from torch_vidrial.runtime import autograd
from torch_vidrial.runtime.kernel import Kernel
from torch_vidrial.runtime.op import Op
from torch_vidrial.tuning.definition import Definition, KernelOptions


@dataclass(frozen=True, eq=False, kw_only=True)
class kernel(KernelOptions):
    """Makes a tuned PyTorch op from a kernel's body and the decorated function, which plans a call.

    docs/kernels.md explains the options. Those below concern the op, and not its kernel.
    """

    backward: Callable[..., Any] | None = None
    setup_context: Callable[..., None] | None = None
    instead: Callable[..., Any] | None = None
    register: bool = True

    def __call__(self, plan: Callable[..., Call[Any]]) -> Any:
        options = {field.name: getattr(self, field.name) for field in fields(KernelOptions)}
        definition = Definition(plan=plan, **options)
        if self.backward and self.mutates:
            raise ValueError(f"{self.name} mutates its inputs, and so cannot have a backward")
        if not self.register and (self.backward or self.instead):
            raise ValueError(f"{self.name} registers no op to have a backward or an instead")
        return RegisteredKernel(definition, self) if self.register else Kernel(definition)


class RegisteredKernel(Kernel):
    """Calling it has the effect of calling `op`, the registered PyTorch operator."""

    def __init__(self, definition: Definition, options: kernel) -> None:
        super().__init__(definition)
        name, plan = definition.name, definition.plan
        returns = typing.get_type_hints(plan).get("return")
        if typing.get_origin(returns) is not Call:
            raise TypeError(f"{name} needs a return annotation such as tv.Call[torch.Tensor]")
        self._required = definition.defaults.count(inspect.Parameter.empty)

        @functools.wraps(plan)
        def params(*inputs: Any) -> tuple[Any, ...]:
            return definition.with_defaults(inputs)

        def unpacked(function: Callable[..., Any]) -> Callable[[Any], Any]:
            return lambda inputs: function(*inputs)

        self._op: Op[Any] = Op(
            name,
            params,
            returns=typing.get_args(returns)[0],
            fake=lambda inputs: plan(*inputs).result,
            reference=unpacked(definition.reference),
            fallback=definition.fallback and unpacked(definition.fallback),
            kernels=[*map(unpacked, filter(None, [options.instead])), self.plan_and_run],
            mutates=definition.mutates,
            repeatable=bool(definition.repeatable),
            gradient=options.backward
            and autograd.ContextGradient(options.backward, options.setup_context),
        )

    @property
    def op(self) -> Any:
        return self._op.op

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) < self._required:
            bound = inspect.signature(self.definition.plan).bind(*inputs, **named)
            bound.apply_defaults()
            inputs = bound.args
        return self._op.dispatch(self.definition.with_defaults(inputs))

    def on_autograd(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates the function that takes over a call whose inputs require gradients."""
        self._op.differentiate = lambda inputs, shortcut: function(*inputs)
        return function

    def differentiate_in_pytorch(self, *inputs: Any) -> Any:
        """The announced fallback, which autograd differentiates."""
        return self._op.in_pytorch(self.definition.with_defaults(inputs))
