"""List your tuning records, or move them between machines."""

import argparse
import collections
import json
from pathlib import Path
from typing import Any

from tabulate import tabulate

from torch_vidrial.cli import record_checks
from torch_vidrial.cli.naming import UsageError
from torch_vidrial.tuning import records, space

_MOST_MIB = 32  # about 50,000 records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "export", "import"], nargs="?", default="list")
    parser.add_argument("file", type=Path, nargs="?")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has {name!r} twice")
    return fields


def _identity(record: records.Record) -> str:
    return json.dumps(vars(record), sort_keys=True)


def _import(path: Path, stored: list[records.Record]) -> None:
    """Adds the whole file or nothing. An entry is stored as it came, with any fields of its own."""
    with path.open("rb") as file:
        content = file.read((_MOST_MIB << 20) + 1)
    if len(content) > _MOST_MIB << 20:
        raise UsageError(f"{path} is over {_MOST_MIB} MiB: if it holds records, split it")
    entries = records.entries_in(path, content, object_pairs_hook=_without_repeats)
    found = records.parse(path, entries, record_checks.check)

    known, new = set(map(_identity, stored)), []
    unused = collections.defaultdict(list)
    for number, (entry, record) in enumerate(zip(entries, found, strict=True), 1):
        if (identity := _identity(record)) not in known:
            known.add(identity)
            new.append(entry)
            if reason := record_checks.why_unused(record):
                unused[reason].append(number)
    if new:
        records.write_entries(records.new_path(), new)
    print(f"added {len(new)} records to {records.folder()}")
    for reason, (first, *others) in unused.items():
        more = f" (and {len(others)} more)" if others else ""
        print(f"record {first}{more} is kept, but will not be chosen: {reason}")


def run(options: argparse.Namespace) -> int:
    stored = records.stored()
    if options.action == "list":
        rows = [
            (r.kernel, r.revision, r.gpu, *map(space.label, (r.spec, r.bucket, r.tuning)))
            for r in stored
        ]
        headers = ["kernel", "revision", "GPU", "Spec", "bucket", "config"]
        print(tabulate(rows, headers) if rows else f"no records in {records.folder()}")
    elif options.file is None:
        raise UsageError(f"{options.action} needs a file")
    elif options.action == "export":
        if options.file.exists():
            raise UsageError(f"{options.file} exists, and records are never overwritten")
        records.write(options.file, stored)
        print(f"wrote {len(stored)} records to {options.file}")
    else:
        _import(options.file, stored)
    return 0
