"""Sweep a kernel's configs beside its peers, and store the winner."""

import argparse
import contextlib
import dataclasses
import math
import re
import time
from pathlib import Path
from typing import Any

import torch

from torch_vidrial.cli import naming, report
from torch_vidrial.cli.isolation import IsolatedSweeper
from torch_vidrial.tuning import records, space
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.progress import ProgressBar
from torch_vidrial.tuning.sweep import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    naming.add_kernel_arguments(parser)
    parser.add_argument(
        "--table",
        action="store_true",
        help="sweep all the kernel's cases, and put the winners in its shipped table",
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for plots")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the budget of each sweep")
    parser.add_argument(
        "--patience", type=float, default=20, help="seconds after which a config counts as hung"
    )


def add_to_table(kernel: Definition, spec: Any, winner: records.Record) -> None:
    """Other GPU models keep their rows. Rows for an earlier revision go."""
    assert kernel.table
    rows = records.read(kernel.table) if kernel.table.exists() else []
    kept = [
        row
        for row in rows
        if row.with_defaults(spec).key() != winner.key()
        and (row.kernel != winner.kernel or row.revision == winner.revision)
    ]
    records.write(kernel.table, sorted([*kept, winner], key=records.Record.key))


def _show(result: Sweep, title: str, folder: Path) -> None:
    print(report.table(result))
    if result.record is None:
        return
    path = folder / (re.sub(r"\W+", "-", title).strip("-") + ".png")
    try:
        report.plot(result, title, path)
        print(f"plot: {path}")
    except naming.UsageError as error:
        print(error)


def run(options: argparse.Namespace) -> int:
    kernel = naming.load_kernel(options.kernel)
    if options.table and kernel.table is None:
        raise naming.UsageError(f"{kernel.name} has no table: give it tv.kernel(..., table=...)")
    if options.table and kernel.table and kernel.table.exists():
        records.read(kernel.table)  # one that cannot be read is not ours to replace
    if not (options.seconds > 0 and options.patience > 0):
        raise naming.UsageError("--seconds and --patience must be positive")
    cases = kernel.cases if options.table and not options.case else naming.parse_cases(options.case)
    for case in cases:
        naming.planned_call(kernel, case)
    if not torch.cuda.is_available():
        raise naming.UsageError("tune needs a GPU. Without one, try explain or precompile")
    naming.named_target(kernel, None)

    failed = False
    with contextlib.closing(IsolatedSweeper(options.kernel, options.patience)) as sweeper:
        for case in cases:
            title, start = f"{kernel.name} {space.label(case)}".strip(), time.monotonic()
            with ProgressBar(title, shown=None) as bar:
                result = sweeper.sweep(case, options.seconds, bar)
            if result.record is None:
                failed = True
            elif options.table:
                call = naming.planned_call(kernel, case)
                # A row overrules the estimate at the sizes that it names, so those must be exact.
                sizes = dict(call.sizes) if kernel.cost else call.bucket()
                add_to_table(kernel, call.spec, dataclasses.replace(result.record, bucket=sizes))
            else:
                records.save(result.record)
            print(f"{title}: {report.summary(result, time.monotonic() - start)}", flush=True)
            if not options.table or report.failures(result):
                _show(result, title, options.out)
    return int(failed)
