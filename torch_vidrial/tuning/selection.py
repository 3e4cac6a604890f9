"""Which config a call gets: the user's record, else the shipped table, else the heuristic."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.tuning import records, space
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.records import Record


class Choice(NamedTuple):
    tuning: Any
    origin: str
    record: Record | None = None


_BEARABLE_COST = 1.05  # as a multiple of the least
_read_table = functools.cache(records.read)


def migrated(kernel: Definition, record: Record) -> Record:
    """With today's names for the fields of its config."""
    renamed = kernel.renamed or {}
    return dataclasses.replace(
        record, tuning={renamed.get(n, n): x for n, x in record.tuning.items()}
    )


def mismatch(kernel: Definition, record: Record) -> str | None:
    """Why the record's config is not a Tuning of this kernel, if so."""
    types = {field.name: type(field.default) for field in dataclasses.fields(kernel.tuning)}
    for name, value in record.tuning.items():
        if name not in types:
            return f"its tuning has the unknown field {name}"
        # Many JSON tools write 2.0 as 2.
        if type(value) is not types[name] and (type(value), types[name]) != (int, float):
            return f"its tuning has {name} = {value!r}, which is no {types[name].__name__}"
    return None


def _usable(
    kernel: Definition, spec: Any, gpu: Target, found: Iterable[Record], listed_as: Any
) -> Iterator[tuple[Any, Record]]:
    """The records of today's kernel, whose configs can run this Spec on this GPU."""
    wanted, fields = (kernel.name, kernel.current_revision(), gpu.arch), space.fields_of(listed_as)
    for record in found:
        found_for = record.kernel, record.revision, record.arch
        if found_for != wanted or record.with_defaults(listed_as).spec != fields:
            continue
        record = migrated(kernel, record)
        if reason := mismatch(kernel, record):
            message = f"a record of {kernel.name} is skipped, and kept: {reason}"
            warnings.warn(message, records.RecordWarning, stacklevel=1)
            continue
        tuning = space.tuning_from(kernel.tuning, record.tuning)
        if kernel.can_run(spec, tuning, gpu):
            yield tuning, record


def _users(kernel: Definition, spec: Any, gpu: Target) -> list[Choice]:
    usable = _usable(kernel, spec, gpu, records.stored(), spec)
    return [Choice(tuning, "your record", record) for tuning, record in usable]


def _shipped(kernel: Definition, spec: Any, gpu: Target) -> list[Choice]:
    table = _read_table(kernel.table) if kernel.table and kernel.table.exists() else []
    usable = _usable(kernel, spec, gpu, table, kernel.table_spec(spec))
    return [Choice(tuning, "the shipped table", record) for tuning, record in usable]


def candidates(kernel: Definition, call: Call[Any], gpu: Target) -> list[Choice]:
    """For the call's bucket, the nearest first."""
    bucket = call.bucket()
    for choice in _users(kernel, call.spec, gpu):
        if choice.record and (choice.record.gpu, choice.record.bucket) == (gpu.model, bucket):
            return [choice]

    def distance(choice: Choice) -> tuple[float, bool]:
        assert choice.record
        listed = choice.record.bucket
        doublings = sum(abs(math.log2(n / listed.get(name, n))) for name, n in bucket.items())
        return doublings, choice.record.gpu != gpu.model

    shipped = sorted(_shipped(kernel, call.spec, gpu), key=distance)
    return shipped or [Choice(each, "the heuristic") for each in kernel.all_untuned(call.spec, gpu)]


def best_fit(kernel: Definition, call: Call[Any], gpu: Target, choices: Sequence[Choice]) -> Choice:
    """A bucket spans a factor of two, in which a config may fill its tiles or the GPU badly."""
    measured_here = choices[0].record and choices[0].record.bucket == call.sizes
    if kernel.cost is None or len(choices) == 1 or measured_here:
        return choices[0]
    costs = [kernel.cost(call.spec, choice.tuning, call.sizes, gpu) for choice in choices]
    # Unlike `min`, this gives a trace no guard.
    bearable = _BEARABLE_COST * functools.reduce(torch.sym_min, costs)
    return next(choice for choice, cost in zip(choices, costs, strict=True) if cost <= bearable)


def choose(kernel: Definition, call: Call[Any], gpu: Target) -> Choice:
    return best_fit(kernel, call, gpu, candidates(kernel, call, gpu))


def reachable(kernel: Definition, spec: Any, gpu: Target) -> list[Any]:
    """Every config that `choose` may give this Spec, at any size, on any GPU of this kind."""
    defaults = [c.tuning for c in _shipped(kernel, spec, gpu)] or kernel.all_untuned(spec, gpu)
    return list(dict.fromkeys([*defaults, *(c.tuning for c in _users(kernel, spec, gpu))]))
