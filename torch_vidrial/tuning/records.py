"""Tuning records: which config won a sweep, as versioned JSON.

Every sweep writes a new file and none is ever rewritten. So writers need no lock, and a file that
this release cannot read stays as it is. Of several records for one key, the newest counts.
"""

import dataclasses
import datetime
import json
import reprlib
import uuid
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin

from torch_vidrial import files, settings
from torch_vidrial.tuning import space

FORMAT = 1


class RecordError(ValueError):
    """A file of records cannot be read."""


class RecordWarning(UserWarning):
    """A record or a file of them was skipped, or could not be written."""


@dataclass(frozen=True)
class Record:
    kernel: str
    revision: str
    gpu: str
    arch: str
    spec: dict[str, Any]
    bucket: dict[str, int]
    tuning: dict[str, Any]
    microseconds: float
    complete: bool  # false when a time budget cut the sweep short
    measured: str  # ISO 8601, in UTC

    def with_defaults(self, spec: Any) -> "Record":
        """A field that the Spec has gained since this was written has its default."""
        return dataclasses.replace(self, spec=space.defaults_of(spec) | self.spec)

    def key(self) -> tuple[Any, ...]:
        sizes = sorted(self.spec.items()), sorted(self.bucket.items())
        return self.kernel, self.revision, self.gpu, *sizes


def now() -> str:
    """For a record's `measured`."""
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")


_JSON_NAMES = {str: "text", dict: "an object", list: "a list", int: "an integer", bool: "a boolean"}


def _field(holder: Any, name: str, kind: type) -> Any:
    if not isinstance(holder, dict):
        raise ValueError(f"{reprlib.repr(holder)} is not an object with {name!r}")
    if name not in holder:
        raise ValueError(f"{name!r} is missing")
    if not isinstance(value := holder[name], int | float if kind is float else kind):
        expected = _JSON_NAMES.get(kind, "a number")
        raise ValueError(f"{name} is {reprlib.repr(value)}, not {expected}")
    return value


def _record_of(entry: Any) -> Record:
    fields = dataclasses.fields(Record)
    kinds: dict[str, Any] = {field.name: get_origin(field.type) or field.type for field in fields}
    record = Record(**{name: _field(entry, name, kind) for name, kind in kinds.items()})
    for name, size in record.bucket.items():
        if not isinstance(size, int) or size <= 0:
            raise ValueError(f"bucket has {name} = {reprlib.repr(size)}, not a positive integer")
    return record


def entries_in(path: Path, content: bytes, **json_options: Any) -> list[Any]:
    """The records of a file, as JSON values."""
    try:
        document = json.loads(content, **json_options)
        version = _field(document, "format", int)
        if version <= FORMAT:
            return list(_field(document, "records", list))
    except RecursionError:
        raise RecordError(f"{path} is damaged: its JSON is nested too deeply") from None
    except UnicodeDecodeError as error:
        raise RecordError(f"{path} is damaged: byte {error.start} is not UTF-8") from error
    except ValueError as error:
        raise RecordError(f"{path} is damaged: {error}") from error
    raise RecordError(
        f"{path} has format {version}, but this torch_vidrial reads up to {FORMAT}: upgrade it"
    )


def parse(
    path: Path, entries: Iterable[Any], check: Callable[[Record], None] = lambda record: None
) -> list[Record]:
    found = []
    for number, entry in enumerate(entries, 1):
        try:
            found.append(_record_of(entry))
            check(found[-1])
        except ValueError as error:
            raise RecordError(f"{path} is damaged: in record {number}, {error}") from error
    return found


def read(path: Path) -> list[Record]:
    try:
        return parse(path, entries_in(path, path.read_bytes()))
    except OSError as error:
        raise RecordError(f"{path} cannot be read: {error.strerror}") from error


def write_entries(path: Path, entries: Iterable[Any]) -> None:
    lines = ",\n".join(map(json.dumps, entries))
    files.publish(path, f'{{"format": {FORMAT}, "records": [\n{lines}\n]}}\n'.encode())


def write(path: Path, records: Iterable[Record]) -> None:
    write_entries(path, map(dataclasses.asdict, records))


def folder() -> Path:
    return settings.cache_dir() / "tuning"


def new_path() -> Path:
    return folder() / f"{uuid.uuid4().hex}.json"


def paths() -> list[Path]:
    try:
        return sorted(folder().glob("*.json"))
    except OSError:  # a cache that cannot even be listed holds no records
        return []


_read_so_far: dict[Path, list[Record]] = {}


def save(record: Record) -> None:
    path = new_path()
    _read_so_far[path] = [record]
    try:
        write(path, [record])
    except OSError as error:
        message = f"{folder()} is not writable ({error.strerror}): tuning ends with this process"
        warnings.warn(message, RecordWarning, stacklevel=1)


def stored() -> list[Record]:
    """The user's records, newest first."""
    for path in paths():
        if path not in _read_so_far:
            try:
                _read_so_far[path] = read(path)
            except RecordError as error:
                _read_so_far[path] = []
                warnings.warn(f"{error}. It is skipped, and kept.", RecordWarning, stacklevel=1)
    here = folder()
    found = [r for path, held in list(_read_so_far.items()) if path.parent == here for r in held]
    return sorted(found, key=lambda record: record.measured, reverse=True)
