"""All that an author says about a kernel."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from torch_vidrial import jit
from torch_vidrial.jit import bodies
from torch_vidrial.jit.bodies.cpp import CppBody
from torch_vidrial.jit.call import Call, leaves
from torch_vidrial.tuning import space
from torch_vidrial.tuning.accuracy import input_scale


class NoTemplateError(TypeError):
    """What was asked for is done only for a body in C++."""


def check_name(name: str) -> list[str]:
    parts = name.split("::")
    if len(parts) != 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f'a name must look like "library::op", not {name!r}')
    return parts


@dataclass(frozen=True, eq=False)
class KernelOptions:
    """The parameters of `tv.kernel` that concern the kernel. docs/kernels.md explains them."""

    name: str
    _: KW_ONLY
    header: str | os.PathLike[str] | None = None
    struct: str | None = None
    body: Any = None
    tuning: type
    reference: Callable[..., Any]
    valid: Callable[[Any, Any, jit.Target], bool] = lambda spec, tuning, gpu: True
    promising: Callable[[Any, Any, jit.Target], bool] = lambda spec, tuning, gpu: True
    swept: Callable[[Any, jit.Target], Sequence[Any] | None] = lambda spec, gpu: None
    heuristic: Callable[[Any, jit.Target], Any] | None = None
    capabilities: Sequence[int] | None = None
    mutates: Sequence[str] = ()
    fallback: Callable[..., Any] | None = None
    repeatable: Callable[[Any], bool] | bool | None = None
    scaled_by: Sequence[str] | None = None
    checked_results: int | None = None
    check: Callable[..., str | None] | None = None
    example: Callable[..., tuple[Any, ...]] | None = None
    cases: Sequence[Mapping[str, Any]] = ({},)
    peers: Mapping[str, Callable[..., Any]] | None = None
    table: Path | None = None
    table_spec: Callable[[Any], Any] = lambda spec: spec
    cost: Callable[[Any, Any, Mapping[str, int], jit.Target], float] | None = None
    revision: int | None = None
    renamed: Mapping[str, str] | None = None
    likely_next: Callable[..., Iterable[tuple[Any, Any]]] = lambda spec, *inputs: ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Definition(KernelOptions):
    plan: Callable[..., Call[Any]]
    implementation: jit.Body = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        check_name(self.name)
        object.__setattr__(self, "implementation", self._implementation())
        if not (dataclasses.is_dataclass(self.tuning) and issubclass(self.tuning, Hashable)):
            raise TypeError(f"the tuning of {self.name} must be a frozen dataclass")
        for each in dataclasses.fields(self.tuning):
            if each.default is dataclasses.MISSING:
                raise TypeError(f"the Tuning field {each.name} needs values: use tv.choices(...)")
            # Records hold these as JSON, and are matched to the fields by type.
            types = {type(value) for value in space.values_of(each)}
            if types not in ({int}, {bool}, {float}):
                raise TypeError(
                    f"the Tuning field {each.name} must be all int, all bool or all float"
                )

    def _implementation(self) -> jit.Body:
        if self.body is not None and self.header is None and self.struct is None:
            if self.repeatable:
                raise ValueError(f"{self.name} has a body in Python, and so cannot be repeatable")
            return bodies.in_python(self.name, self.body)
        if self.body is not None or self.header is None or self.struct is None:
            raise TypeError(f"{self.name} needs either a body, or a header and a struct")
        object.__setattr__(self, "header", header := Path(self.header).resolve())
        if not header.is_file():
            raise FileNotFoundError(f"the header of {self.name}, {header}, does not exist")
        name = self.name.removeprefix("vidrial::").lstrip("_").replace("::", "_")
        return CppBody(jit.Template(name, header, self.struct))

    @property
    def template(self) -> jit.Template:
        if not isinstance(self.implementation, CppBody):
            raise NoTemplateError(
                f"{self.name} is written in {self.implementation.language}, which compiles at "
                "the first call: only a kernel in C++ can be explained or precompiled"
            )
        return self.implementation.template

    @functools.cached_property
    def defaults(self) -> tuple[Any, ...]:
        """One for each parameter. The dispatcher drops trailing arguments that equal theirs."""
        return tuple(p.default for p in inspect.signature(self.plan).parameters.values())

    def named(self, names: Sequence[str], inputs: Sequence[Any]) -> list[Any]:
        """Among the plan's inputs, or among the fields of those that are NamedTuples."""
        found = dict(zip(inspect.signature(self.plan).parameters, inputs, strict=False))
        for x in inputs:
            found = x._asdict() | found if hasattr(x, "_fields") else found
        return [found[name] for name in names]

    def scale_of(self, inputs: Sequence[Any]) -> float:
        """The inputs' scale, as the accuracy bound takes it."""
        scaled = inputs if self.scaled_by is None else self.named(self.scaled_by, inputs)
        return input_scale(leaves(scaled))

    def repeats(self, spec: Any) -> bool:
        return bool(self.repeatable(spec) if callable(self.repeatable) else self.repeatable)

    def with_defaults(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return (*inputs, *self.defaults[len(inputs) :])

    def current_revision(self) -> str:
        """The author's number, or else a digest of the author's own source."""
        if self.revision is not None:
            return str(self.revision)
        return self.implementation.digest()[:16]

    def can_run(self, spec: Any, tuning: Any, gpu: jit.Target) -> bool:
        """Whether the GPU has such clusters, if the config asks for any, and it is `valid`."""
        largest = gpu.multiprocessors if gpu.generation.has_clusters else 1
        return getattr(tuning, "blocks_per_cluster", 1) <= largest and self.valid(spec, tuning, gpu)

    def tunings(self, spec: Any, gpu: jit.Target) -> list[Any]:
        """The configs that a sweep tries."""
        if (own := self.swept(spec, gpu)) is not None:
            return [t for t in own if self.can_run(spec, t, gpu)]
        every = space.every_tuning(self.tuning)
        return [t for t in every if self.can_run(spec, t, gpu) and self.promising(spec, t, gpu)]

    def untuned(self, spec: Any, gpu: jit.Target) -> Any:
        return self.all_untuned(spec, gpu)[0]

    def all_untuned(self, spec: Any, gpu: jit.Target) -> list[Any]:
        """A heuristic may give a list, for `cost` to choose from."""
        if self.heuristic:
            found = self.heuristic(spec, gpu)
            return found if isinstance(found, list) else [found]
        for tuning in self.tunings(spec, gpu):
            return [tuning]
        raise ValueError(f"no config of {self.name} is valid for {spec} on {gpu.model}")

    def has_config(self, spec: Any, gpu: jit.Target) -> bool:
        try:
            self.untuned(spec, gpu)
        except ValueError:
            return False
        return True

    def covers(self, gpu: jit.Target) -> bool:
        return gpu.capability in self.capabilities if self.capabilities else gpu.capability >= 80

    def unsupported_on(self, gpu: jit.Target) -> str | None:
        if not self.covers(gpu):
            return f"it has no kernel for {gpu.model} ({gpu.arch})"
        return self.implementation.unsupported_reason(gpu)

    def example_inputs(self, device: str, case: Mapping[str, Any]) -> tuple[Any, ...]:
        if self.example is None:
            raise ValueError(f"{self.name} needs tv.kernel(..., example=...) to make its inputs")
        known = list(inspect.signature(self.example).parameters)[1:]
        if unknown := [name for name in case if name not in known]:
            raise ValueError(f"{self.name} has no {unknown[0]}: it has {', '.join(known)}")
        return self.example(device, **case)
