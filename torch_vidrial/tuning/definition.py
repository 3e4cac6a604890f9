"""All that an author says about a kernel."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_vidrial import jit
from torch_vidrial.jit import headers
from torch_vidrial.tuning import space
from torch_vidrial.tuning.accuracy import input_scale
from torch_vidrial.tuning.call import Call


@dataclass(frozen=True, eq=False)
class Definition:
    """The fields after `plan` are the arguments of `tv.kernel`; docs/kernels.md explains them."""

    plan: Callable[..., Call[Any]]
    name: str
    header: Path
    struct: str
    tuning: type
    reference: Callable[..., Any]
    valid: Callable[[Any, Any, jit.Target], bool] = lambda spec, tuning, gpu: True
    promising: Callable[[Any, Any, jit.Target], bool] = lambda spec, tuning, gpu: True
    heuristic: Callable[[Any, jit.Target], Any] | None = None
    capabilities: Sequence[int] | None = None
    mutates: Sequence[str] = ()
    backward: Callable[..., Any] | None = None
    setup_context: Callable[..., None] | None = None
    fallback: Callable[..., Any] | None = None
    instead: Callable[..., Any] | None = None
    repeatable: Callable[[Any], bool] | None = None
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

    def __post_init__(self) -> None:
        parts = self.name.split("::")
        if len(parts) != 2 or not all(part.isidentifier() for part in parts):
            raise ValueError(f'a kernel\'s name must look like "library::op", not {self.name!r}')
        if not self.header.is_file():
            raise FileNotFoundError(f"the header of {self.name}, {self.header}, does not exist")
        if not (dataclasses.is_dataclass(self.tuning) and issubclass(self.tuning, Hashable)):
            raise TypeError(f"the tuning of {self.name} must be a frozen dataclass")
        if self.repeatable and self.mutates:
            raise ValueError(f"{self.name} mutates its inputs, and so cannot be repeatable")
        if self.backward and self.mutates:
            raise ValueError(f"{self.name} mutates its inputs, and so cannot have a backward")
        for each in dataclasses.fields(self.tuning):
            if each.default is dataclasses.MISSING:
                raise TypeError(f"the Tuning field {each.name} needs values: use tv.choices(...)")
            # Records hold these as JSON, and are matched to the fields by type.
            types = {type(value) for value in space.values_of(each)}
            if types not in ({int}, {bool}, {float}):
                raise TypeError(
                    f"the Tuning field {each.name} must be all int, all bool or all float"
                )

    @functools.cached_property
    def template(self) -> jit.Template:
        name = self.name.removeprefix("vidrial::").lstrip("_").replace("::", "_")
        return jit.Template(name, self.header, self.struct)

    @functools.cached_property
    def defaults(self) -> tuple[Any, ...]:
        """One for each parameter. The dispatcher drops trailing arguments that equal theirs."""
        return tuple(p.default for p in inspect.signature(self.plan).parameters.values())

    @functools.cached_property
    def mutated_positions(self) -> list[int]:
        return self.positions_of(self.mutates)

    def positions_of(self, parameters: Sequence[str]) -> list[int]:
        names = list(inspect.signature(self.plan).parameters)
        return [names.index(name) for name in parameters]

    def scale_of(self, inputs: Sequence[Any]) -> float:
        """The inputs' scale, as the accuracy bound takes it."""
        if self.scaled_by is not None:
            inputs = [inputs[position] for position in self.positions_of(self.scaled_by)]
        return input_scale(inputs)

    def with_defaults(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return (*inputs, *self.defaults[len(inputs) :])

    def current_revision(self) -> str:
        """The author's number, or else a digest of the author's own headers."""
        if self.revision is not None:
            return str(self.revision)
        return headers.local_digest(self.header)[:16]

    def tunings(self, spec: Any, gpu: jit.Target) -> list[Any]:
        """The configs that a sweep tries."""
        every = space.every_tuning(self.tuning)
        return [t for t in every if self.valid(spec, t, gpu) and self.promising(spec, t, gpu)]

    def untuned(self, spec: Any, gpu: jit.Target) -> Any:
        if self.heuristic:
            return self.heuristic(spec, gpu)
        for tuning in self.tunings(spec, gpu):
            return tuning
        raise ValueError(f"no config of {self.name} is valid for {spec} on {gpu.model}")

    def covers(self, gpu: jit.Target) -> bool:
        return gpu.capability in self.capabilities if self.capabilities else gpu.capability >= 80

    def example_inputs(self, device: str, case: Mapping[str, Any]) -> tuple[Any, ...]:
        if self.example is None:
            raise ValueError(f"{self.name} needs tv.kernel(..., example=...) to make its inputs")
        known = list(inspect.signature(self.example).parameters)[1:]
        if unknown := [name for name in case if name not in known]:
            raise ValueError(f"{self.name} has no {unknown[0]}: it has {', '.join(known)}")
        return self.example(device, **case)
