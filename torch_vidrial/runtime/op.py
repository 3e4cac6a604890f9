"""`tv.Op`: what is computed, declared once. docs/ops.md explains each field."""

import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial._torch_compat import in_forward_mode, schema_of
from torch_vidrial.emulator.context import this_thread
from torch_vidrial.jit.call import first_tensor, tensors_in
from torch_vidrial.runtime import autograd, fallback, registration, replay, reporting
from torch_vidrial.runtime.roles import Role
from torch_vidrial.runtime.shortcut import Shortcut, needs_gradients, unobserved
from torch_vidrial.runtime.trace import NotRepeatable
from torch_vidrial.runtime.traced_tensor import TracedTensor

P = TypeVar("P", bound=tuple[Any, ...])
_defined: dict[str, list["Op[Any]"]] = {}


@dataclass(eq=False, repr=False)
class Op(Generic[P]):
    """Registers `torch.ops.library.op`. Each function gets the call's `params`, a NamedTuple."""

    name: str
    params: Callable[..., P]
    _: KW_ONLY
    fake: Callable[[P], Any]
    reference: Callable[[P], Any]
    kernels: Sequence[Callable[[P], Any]]
    check: Callable[[P], object] = lambda p: None
    returns: Any = Tensor
    results: Mapping[str, Role] = field(default_factory=lambda: {"out": Role(grad=True)})
    unsupported: Callable[[P], str | None] = lambda p: None
    fallback: Callable[[P], Any] | None = None
    gradient: autograd.Rule | None = None
    forward_only: Callable[[P], str | None] | None = None
    mutates: Sequence[str] = ()
    dims: Callable[[P], Mapping[str, str]] = lambda p: {}
    flops: Callable[[P], int] | None = None
    repeatable: bool = False
    backward: Callable[..., Mapping[str, Tensor]] = field(init=False)  # of a KernelGradient

    def __post_init__(self) -> None:
        if self.mutates and self.gradient:
            raise ValueError(f"{self.name} mutates its inputs, and so cannot have a gradient")
        self.signature = registration.signature_of(self.name, self.params, self.returns)
        self.names = tuple(self.signature.parameters)
        hints = typing.get_type_hints(self.params, include_extras=True)
        self.roles = {name: _role_in(hints.get(name)) for name in self.names}
        self._casts = tuple(i for i, role in enumerate(self.roles.values()) if role.autocast)
        finish = self._mark_mutated if self.mutates else None
        self.replayed = replay.Replayed(self.plan_and_run, finish) if self.repeatable else None
        self.run = self.replayed or self.plan_and_run
        self._replays = self.replayed and self.replayed.current
        self.op = registration.register(self)
        self._shortcut = Shortcut(schema_of(self.op).arguments)
        self.differentiate = (self.gradient or autograd.NoGradient()).bind(self)
        # Defining a name again, as a notebook does, destroys the operator that earlier ops hold.
        for earlier in _defined.setdefault(self.name, []):
            earlier.op, earlier._shortcut, earlier._replays = self.op, Shortcut([]), None
        _defined[self.name].append(self)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return self.dispatch(self.autocast(self.params(*inputs, **named)))

    def autocast(self, p: P) -> P:
        if not self._casts:
            return p
        device_type = "cuda" if getattr(p[self._casts[0]], "is_cuda", False) else "cpu"
        if not torch.is_autocast_enabled(device_type):
            return p
        dtype, values = torch.get_autocast_dtype(device_type), list(p)
        for i in self._casts:
            x = values[i]
            if (
                isinstance(x, Tensor)
                and x.is_floating_point()
                and x.dtype not in (dtype, torch.float64)
            ):
                values[i] = x.to(dtype)
        return self.params(*values)

    def dispatch(self, p: P) -> Any:
        """There are two routes: the eager shortcut and the dispatcher. Both end in `run`."""
        if torch.compiler.is_compiling():
            if self.gradient and self.gradient.composite and in_forward_mode():
                return self.in_pytorch(p)  # which Dynamo can trace here, but not within the op
            return self.op(*p)
        # What follows comes to the same replay, and traces it the first time.
        if self._replays and unobserved():
            result = self._replays().run(p, this_thread.number, torch.is_grad_enabled())
            if result is not None and result is not False:
                return result
        if self._shortcut.applies(p):
            return self.with_gradients(p, True) if needs_gradients(p) else self.run(p)
        return self.plan_and_run(p) if TracedTensor in map(type, p) else self._through_dispatcher(p)

    def _through_dispatcher(self, p: P) -> Any:
        if not self._shortcut.has_usual_types(p):
            self.check(p)  # the dispatcher would convert or refuse them, and say less
        return self.op(*p)

    def with_gradients(self, p: P, shortcut: bool) -> Any:
        if not shortcut and in_forward_mode():
            return self.in_pytorch(p)
        if self.forward_only and (reason := self.forward_only(p)):
            return autograd.forward_only(self, p, reason)
        return self.differentiate(p, shortcut)

    def in_pytorch(self, p: P) -> Any:
        """An op with no derivative of its own would silently give none, so PyTorch runs it."""
        self.check(p)
        self.fake(p)  # in which the plan of a `tv.kernel` has its checks
        if not jit.on_gpu(first_tensor(p)):
            reporting.note(self.name, reporting.NO_GPU)
            return self.reference(p)
        if in_forward_mode():  # which PyTorch's fused kernels lack too
            fallback.announce(self.name, "it has no forward-mode derivative")
            return self.reference(p)
        fallback.announce(self.name, self.unsupported(p) or fallback.NO_BACKWARD)
        return (self.fallback or self.reference)(p)

    def on_kernels(self, p: P) -> bool:
        """Whether they run this valid call. If a GPU's does fall back, that is announced."""
        first = first_tensor(p)
        if not jit.on_gpu(first):
            return False
        if reason := self.unsupported(p):
            if isinstance(first, TracedTensor):
                raise NotRepeatable(reason)
            fallback.announce(self.name, reason)
        return not reason

    def dims_of(self, p: P) -> tuple[dict[str, str], list[str]]:
        """The letters of this call's parameters, and those of its results."""
        own = self.dims(p)
        inputs = {name: own.get(name, role.dims) for name, role in self.roles.items()}
        return inputs, [own.get(name, role.dims) for name, role in self.results.items()]

    def plan_and_run(self, p: P) -> Any:
        self.check(p)
        earlier = reporting.this_thread.left_to_pytorch
        if self.on_kernels(p):
            result = next((x for kernel in self.kernels if (x := kernel(p)) is not None), None)
        else:
            formula = self.fallback if jit.on_gpu(first_tensor(p)) else None
            result = fallback.filled(self.name, self.fake(p), (formula or self.reference)(p))
        if reporting.sessions and reporting.this_thread.left_to_pytorch == earlier:
            reporting.note(self.name, None if jit.on_gpu(first_tensor(p)) else reporting.NO_GPU)
        return self._mark_mutated(p, result)

    def _mark_mutated(self, p: P, result: Any) -> Any:
        for name in self.mutates:
            torch.autograd.graph.increment_version(tensors_in(p[self.names.index(name)]))
        return result


def _role_in(annotation: Any) -> Role:
    # Python 3.10 wraps the annotation of a parameter whose default is None in an Optional.
    parts = [
        x for outer in (annotation, *typing.get_args(annotation)) for x in typing.get_args(outer)
    ]
    return next((x for x in parts if isinstance(x, Role)), Role())
