"""A Tuning dataclass as a space of configs."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def choices(default: T, *others: T) -> T:
    """A field of a Tuning. A sweep tries every value; an untuned call uses the first."""
    return dataclasses.field(default=default, metadata={"choices": (default, *others)})


def unrecorded(default: T) -> T:
    """A field of a Spec that records leave out, so that one serves all its values."""
    return dataclasses.field(default=default, metadata={"recorded": False})


def _recorded_fields(config: Any) -> list[dataclasses.Field[Any]]:
    return [f for f in dataclasses.fields(config) if f.metadata.get("recorded", True)]


@dataclasses.dataclass(frozen=True)
class NoTuning:
    """For a kernel with one config."""


def values_of(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    """A field that is not made by `choices` has only its default."""
    return tuple(field.metadata.get("choices", (field.default,)))


def every_tuning(tuning_type: type) -> list[Any]:
    fields = dataclasses.fields(tuning_type)
    axes = [values_of(field) for field in fields]
    names = [field.name for field in fields]
    return [tuning_type(**dict(zip(names, row, strict=True))) for row in itertools.product(*axes)]


def _values_named(tuning: Any, name: str) -> tuple[Any, ...]:
    (field,) = (field for field in dataclasses.fields(tuning) if field.name == name)
    return values_of(field)


def is_largest(tuning: Any, name: str, valid: Callable[[Any], bool]) -> bool:
    """Whether no larger value of this field is valid, with the others as they are."""
    larger = (value for value in _values_named(tuning, name) if value > getattr(tuning, name))
    return not any(valid(dataclasses.replace(tuning, **{name: value})) for value in larger)


def with_largest(tuning: Any, name: str, valid: Callable[[Any], bool]) -> Any:
    """With this field's largest valid value, or None if it has none."""
    values = sorted(_values_named(tuning, name), reverse=True)
    each = (dataclasses.replace(tuning, **{name: value}) for value in values)
    return next(filter(valid, each), None)


def fields_of(config: Any) -> dict[str, Any]:
    """A Spec, a Tuning or a mapping, as JSON values."""
    if not isinstance(config, Mapping):
        config = {field.name: getattr(config, field.name) for field in _recorded_fields(config)}
    return {
        name: value if isinstance(value, int | float) else str(value).removeprefix("torch.")
        for name, value in config.items()
    }


def tuning_from(tuning_type: type, fields: Mapping[str, Any]) -> Any:
    """From JSON values. A field that they lack has its default."""
    types: dict[str, Any] = {f.name: type(f.default) for f in dataclasses.fields(tuning_type)}
    return tuning_type(**{name: types[name](value) for name, value in fields.items()})


def defaults_of(config: Any) -> dict[str, Any]:
    """The fields that have defaults, as JSON values."""
    fields = _recorded_fields(config)
    return fields_of({f.name: f.default for f in fields if f.default is not dataclasses.MISSING})


def label(config: Any) -> str:
    """The form that the command line accepts."""
    return " ".join(f"{name}={value}" for name, value in fields_of(config).items())


def differences(a: Any, b: Any) -> int:
    return sum(x != y for x, y in zip(fields_of(a).values(), fields_of(b).values(), strict=True))
