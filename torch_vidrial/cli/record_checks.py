"""What `records import` asks of a record, beyond the form that every stored file has."""

import dataclasses
import datetime
import functools
import math
import reprlib
from typing import Any

import torch

from torch_vidrial import jit
from torch_vidrial.cli import naming
from torch_vidrial.jit.program import CppType
from torch_vidrial.tuning import selection, space
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.records import Record

_BUILT_IN = {kernel.definition.name: kernel.definition for kernel in naming.BUILT_IN.values()}
_CONTEXT_PARALLEL = "vidrial::context_parallel_"


def check(record: Record) -> None:
    """Raises ValueError for a value that no sweep can have written."""
    # A kernel's Tuning holds numbers. Context parallelism names its strategy.
    named = record.kernel.startswith(_CONTEXT_PARALLEL)
    parts: list[tuple[str, dict[str, Any], Any, str]] = [
        ("spec", record.spec, int | float | str, "a number, true, false or a name"),
        ("tuning", record.tuning, str if named else int | float, "a name" if named else "a number"),
    ]
    for part, fields, types, expected in parts:
        for name, value in fields.items():
            if not isinstance(value, types) or value != value:
                raise ValueError(f"{part} has {name} = {reprlib.repr(value)}, not {expected}")
    for name in ("kernel", "revision", "gpu", "arch"):  # which are matched exactly
        if not (text := getattr(record, name)).isprintable() or text != text.strip():
            raise ValueError(f"{name} is {text[:80]!a}, with a stray space or control character")
    for name, size in record.bucket.items():
        if isinstance(size, bool) or size.bit_count() != 1:
            raise ValueError(f"bucket has {name} = {reprlib.repr(size)}, not a power of two")
    if not 0 <= record.microseconds < math.inf:
        raise ValueError(f"microseconds is {record.microseconds}, not a time")
    try:  # records are ordered by this text
        measured = datetime.datetime.fromisoformat(record.measured.replace("Z", "+00:00"))
    except ValueError:
        measured = None
    if measured is None or measured.utcoffset():
        raise ValueError(f"measured is {record.measured[:40]!r}, not ISO 8601 in UTC")


@functools.cache
def _example_spec(kernel: Definition) -> Any:
    return naming.planned_call(kernel, {}).spec


def why_unused(record: Record) -> str | None:
    """Such a record may serve another release, so it is kept. Users' kernels are not known here."""
    kernel = _BUILT_IN.get(record.kernel)
    if kernel is None:
        ours = record.kernel.startswith("vidrial::")
        unknown = ours and not record.kernel.startswith(_CONTEXT_PARALLEL)
        return f"this release has no kernel {record.kernel}" if unknown else None
    if record.revision != kernel.current_revision():
        return f"{kernel.name} has revision {kernel.current_revision()}, not {record.revision}"
    record = selection.migrated(kernel, record)
    if mismatch := selection.mismatch(kernel, record):
        return mismatch

    example = _example_spec(kernel)
    fields, known = record.with_defaults(example).spec, space.fields_of(example)
    if odd := sorted(fields.keys() ^ known.keys()):
        return f"its spec {'lacks' if odd[0] in known else 'has the unknown field'} {odd[0]}"
    # Of a type in C++, a record has only a digest.
    fields = {n: x for n, x in fields.items() if not isinstance(getattr(example, n), CppType)}
    values = {n: vars(torch).get(x) if isinstance(x, str) else x for n, x in fields.items()}
    for name, value in values.items():
        if type(value) is not (expected := type(getattr(example, name))):
            return f"its spec has {name} = {fields[name]!r}, which is no {expected.__name__}"
    try:
        gpu = jit.target_named(record.arch)
        spec, tuning = dataclasses.replace(example, **values), kernel.tuning(**record.tuning)
        # The two differ for a GPU that ran as another.
        if gpu.arch == record.arch and not kernel.can_run(spec, tuning, gpu):
            return f"its config is not valid for its spec on {record.arch}"
    except (ValueError, ArithmeticError, LookupError) as error:
        return f"its config cannot run: {error}"
    return None
