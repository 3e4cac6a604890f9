"""List your tuning records, or move them between machines."""

import argparse
from pathlib import Path

from tabulate import tabulate

from torch_vidrial.cli.naming import UsageError
from torch_vidrial.tuning import records, space


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "export", "import"], nargs="?", default="list")
    parser.add_argument("file", type=Path, nargs="?")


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
        new = [record for record in records.read(options.file) if record not in stored]
        if new:
            records.write(records.new_path(), new)
        print(f"added {len(new)} records to {records.folder()}")
    return 0
