"""Tuning records: which config won a sweep, as versioned JSON.

Every sweep writes a new file and none is ever rewritten. So writers need no lock, and a file that
this release cannot read stays as it is. Of several records for one key, the newest counts.
"""

import dataclasses
import datetime
import json
import uuid
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin

from torch_vidrial import files, settings
from torch_vidrial.tuning import space

FORMAT = 1


class RecordError(ValueError):
    """A file of records cannot be read."""


class RecordWarning(UserWarning):
    """A file of records was skipped, or could not be written."""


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


def _parse(entry: Any) -> Record:
    values = {}
    for field in dataclasses.fields(Record):
        value = entry[field.name]
        expected: Any = int | float if field.type is float else get_origin(field.type) or field.type
        if not isinstance(value, expected):
            raise TypeError(f"{field.name} is {value!r}")
        values[field.name] = value
    if not all(isinstance(size, int) and size > 0 for size in values["bucket"].values()):
        raise TypeError(f"bucket is {values['bucket']!r}")
    return Record(**values)


def read(path: Path) -> list[Record]:
    try:
        document = json.loads(path.read_bytes())
        version = document["format"]
        if not isinstance(version, int):
            raise TypeError(f"format is {version!r}")
        if version <= FORMAT:
            return [_parse(entry) for entry in document["records"]]
    except OSError as error:
        raise RecordError(f"{path} cannot be read: {error.strerror}") from error
    except KeyError as error:
        raise RecordError(f"{path} is damaged: {error} is missing") from error
    except (ValueError, TypeError) as error:
        raise RecordError(f"{path} is damaged: {error}") from error
    raise RecordError(
        f"{path} has format {version}, but this torch_vidrial reads up to {FORMAT}: upgrade it"
    )


def write(path: Path, records: Iterable[Record]) -> None:
    lines = ",\n".join(json.dumps(dataclasses.asdict(record)) for record in records)
    files.publish(path, f'{{"format": {FORMAT}, "records": [\n{lines}\n]}}\n'.encode())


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
