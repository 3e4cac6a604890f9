"""`tv.Gradient` and `tv.KernelGradient`: how a declared op is differentiated."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_vidrial import _torch_compat, jit
from torch_vidrial.jit.call import first_tensor, leaves, tensors_in
from torch_vidrial.runtime import autograd, fallback, replay, shortcut
from torch_vidrial.runtime.op import Op
from torch_vidrial.runtime.trace import NotRepeatable

Tensors = Sequence[Any]  # any of which may be None
# From the params and the results as saved, the results' gradients and the names that need theirs.
Backward = Callable[[Any, Tensors, Tensors, Sequence[str]], Mapping[str, Tensor]]


def _parameter(name: str) -> str:
    return name.partition("[")[0]


def tensor_named(p: Any, name: str) -> Tensor:
    parameter, _, index = name.removesuffix("]").partition("[")
    return getattr(p, parameter)[int(index)] if index else getattr(p, parameter)


def _new_contiguous(p: Any, name: str) -> Tensor:
    x = tensor_named(p, name)
    return x.new_empty(x.shape)


def _getter(positions: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple(items[i] for i in positions)


@dataclass(frozen=True)
class Gradient:
    """A backward that is made of ops, and so can itself be compiled and differentiated."""

    backward: Backward
    save: Callable[[Any, Tensors, Sequence[str]], tuple[Any, Tensors]] = lambda p, results, _: (
        p,
        results,
    )
    """The params and the results, with None for what these gradients do not need."""
    for_backward: Callable[[Any], Any] = lambda p: p
    """The params with which the op also returns what only its backward needs."""
    visible: Callable[[Any, list[Tensor]], Sequence[Tensor]] = lambda p, results: results
    """Of those results, the ones that the caller's params ask for."""

    composite: ClassVar[bool] = True

    def bind(self, op: Op[Any]) -> autograd.Differentiate:
        function, tensors_of = _function_of(op, self, self._backward_of(op))

        def attach(p: Any, result: Any, apply: Callable[..., Any] = function.apply) -> Any:
            results: Any = [result] if (single := isinstance(result, Tensor)) else list(result)
            if shortcut.records_gradients():
                attached = apply((p, results), *tensors_of(p))
                results[: len(attached)] = attached
            return results[0] if single else type(result)(self.visible(p, results))

        def plan_and_run(p: Any) -> Any:
            if op.forward_only and op.forward_only(p):  # asked again, for the guards
                raise NotRepeatable(op.name)
            return op.plan_and_run(self.for_backward(p))

        def differentiate(p: Any, by_shortcut: bool) -> Any:
            result = by_shortcut and op.replayed and op.replayed.attempt(p, plan_and_run, attach)
            if result is not False and result is not None:
                return result
            if op.fallback and _falls_back(op, p):
                return op.in_pytorch(p)
            return attach(
                p, autograd.below_autograd(op.dispatch, self.for_backward(p)), function.call
            )

        return differentiate

    def _backward_of(self, op: Op[Any]) -> Backward:
        return self.backward


def _falls_back(op: Op[Any], p: Any) -> bool:
    op.check(p)
    return op.unsupported(p) is not None


def _function_of(op: Op[Any], gradient: Gradient, run: Backward) -> tuple[Any, Any]:
    """An autograd function that attaches finished results, and what picks its tensor inputs."""
    kinds = [str(argument.type) for argument in _torch_compat.schema_of(op.op).arguments]
    lists = [i for i, kind in enumerate(kinds) if "List[" in kind and "Tensor" in kind]
    if [kinds[i] for i in lists] not in ([], ["List[Tensor]"]):
        raise TypeError(
            f"{op.name} has a gradient, so it can take only one list of tensors, without None"
        )
    tensors = [i for i, kind in enumerate(kinds) if "Tensor" in kind and i not in lists]
    others = [i for i, kind in enumerate(kinds) if "Tensor" not in kind]
    single_tensors, others_of = _getter(tensors), _getter(others)
    single_names = single_tensors(op.names)
    tensors_of = (lambda p: (*single_tensors(p), *p[lists[0]])) if lists else single_tensors
    in_order = _getter([(others + tensors + lists).index(i) for i in range(len(kinds))])
    differentiable = [role.grad for role in op.results.values()]
    count = sum(differentiable)
    if not all(differentiable[:count]):
        raise ValueError(f"the differentiable results of {op.name} must come first")
    lacking = {name for name, role in op.roles.items() if not role.grad}

    @functools.cache
    def names_of(count: int) -> tuple[str, ...]:
        """The tensors of a list are `name[0]`, `name[1]` and so on."""
        listed = (f"{op.names[lists[0]]}[{i}]" for i in range(count - len(single_names)))
        return *single_names, *listed

    @functools.cache
    def wanted_by(needs: tuple[bool, ...]) -> tuple[str, ...]:
        return tuple(itertools.compress(names_of(len(needs) - 1), needs[1:]))

    def forward(ctx: Any, call: tuple[Any, list[Tensor]], *_: Any) -> tuple[Tensor, ...]:
        p, results = gradient.save(*call, wanted_by(ctx.needs_input_grad))
        ctx.save_for_backward(*tensors_of(p), *results)
        ctx.set_materialize_grads(False)
        ctx.others = others_of(p)
        return tuple(call[1][:count])

    def gradients(call: tuple[Any, ...]) -> tuple[Any, ...]:
        saved, d_results, others, needs = call
        names, wanted = names_of(len(needs) - 1), wanted_by(needs)
        if missing := [name for name in wanted if _parameter(name) in lacking]:
            raise NotImplementedError(f"{op.name} has no gradient for {min(missing)}")
        if not tensors_in(d_results):
            return (None,) * len(needs)
        listed = list(saved[len(tensors) : len(names)])
        p = gradient.for_backward(op.params(*in_order((*others, *saved[: len(tensors)], listed))))
        found = run(p, saved[len(names) :], d_results, wanted)
        return None, *(found[name] if name in wanted else None for name in names)

    replayed = replay.Replayed(gradients) if op.repeatable else gradients

    def backward(ctx: Any, *d_results: Tensor | None) -> Any:
        call = ctx.saved_tensors, d_results, ctx.others, ctx.needs_input_grad
        plain = (
            not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and shortcut.unobserved()
        )
        return replayed(call) if plain else gradients(call)

    return autograd.function_named(op.name, forward, backward), tensors_of


@dataclass(frozen=True)
class KernelGradient(Gradient):
    """A backward that launches kernels itself, and so runs in an op of its own.

    That op takes the forward's params, and so gains an argument when the forward does.
    """

    fake: Callable[[Any, str], Tensor] = _new_contiguous
    """An empty gradient of that name, with its strides."""
    formula: Backward | None = None
    """For higher derivatives. The default differentiates the op's reference."""
    reference: Backward | None = None
    """For the calls that the kernels do not run. The default is the formula."""
    flops: Callable[[Any, Tensors], int] | None = None
    """From the params and the results' gradients."""

    composite: ClassVar[bool] = False

    def _backward_of(self, op: Op[Any]) -> Backward:
        formula = self.formula or functools.partial(_backward_of_reference, op)
        reference = self.reference or formula
        first, second = len(op.names), len(op.names) + len(op.results)

        def parts(b: Any) -> tuple[Any, Tensors, Tensors, list[str]]:
            return op.params(*b[:first]), b[first:second], b[second:-1], b.wanted.split()

        def listed(function: Backward) -> Callable[[Any], list[Tensor]]:
            return lambda b: list(map(function(*parts(b)).__getitem__, b.wanted.split()))

        def fake(b: Any) -> list[Tensor]:
            return [self.fake(parts(b)[0], name) for name in b.wanted.split()]

        def run(b: Any) -> Any:
            if op.on_kernels(parts(b)[0]):
                return listed(self.backward)(b)
            return fallback.filled(op.name, fake(b), listed(reference)(b))

        backward_op = _BackwardOp(
            re.sub("::_?", "::_", op.name) + "_backward",
            _backward_params(op),
            returns=list[Tensor],
            fake=fake,
            reference=listed(reference),
            kernels=[run],
            gradient=autograd.SecondDerivative(op.name, listed(formula)),
            dims=lambda b: op.dims(parts(b)[0]),
            flops=self.flops and (lambda b: self.flops(*parts(b)[:3:2])),  # type: ignore[misc]
            repeatable=op.repeatable,
        )

        def backward(p: Any, results: Tensors, d_results: Tensors, wanted: Sequence[str]) -> Any:
            if _torch_compat.in_forward_mode():  # torch.func cannot nest within the dispatcher
                if jit.on_gpu(first_tensor(p)):
                    fallback.announce(op.name, "it has no forward-mode derivative")
                return formula(p, results, d_results, wanted)
            b = backward_op.params(*p, *results, *d_results, " ".join(wanted))
            return dict(zip(wanted, backward_op.dispatch(b), strict=True))

        op.backward = backward
        return backward


class _BackwardOp(Op[Any]):
    def dims_of(self, p: Any) -> tuple[dict[str, str], list[str]]:
        own, (inputs, _) = self.dims(p), super().dims_of(p)
        inputs |= {f"d_{name}": letters for name, letters in own.items()}
        # The gradient of a tensor that the batch shares would be summed over vmap's too.
        wanted = map(_parameter, p.wanted.split())
        return inputs, ["" if "b" in self.roles[n].shared else inputs[n] for n in wanted]

    def in_pytorch(self, p: Any) -> Any:
        raise NotImplementedError(f"{self.name} has no forward-mode derivative")


def _backward_params(op: Op[Any]) -> Any:
    fields = [
        *((name, x.annotation, op.roles[name]) for name, x in op.signature.parameters.items()),
        *((name, Tensor | None, role) for name, role in op.results.items()),
        *((f"d_{name}", Tensor | None, role) for name, role in op.results.items() if role.grad),
    ]
    annotated = [(name, Annotated[kind, role]) for name, kind, role in fields]
    return NamedTuple("BackwardParams", [*annotated, ("wanted", str)])


def _backward_of_reference(
    op: Op[Any], p: Any, results: Tensors, d_results: Tensors, wanted: Sequence[str]
) -> dict[str, Tensor]:
    """It depends on the forward's inputs and not its results, so it can be differentiated."""
    names = [
        [f"{name}[{i}]" for i in range(len(x))] if isinstance(x, list) else name
        for name, x in zip(op.names, p, strict=True)
    ]
    values = [y for x in p for y in (x if isinstance(x, list) else [x])]
    found = autograd.pull_back(
        lambda flat: op.reference(op.params(*autograd.like(names, flat))),
        values,
        [name in wanted for name in leaves(names)],
        d_results,
    )
    return dict(zip(leaves(names), found, strict=True))
