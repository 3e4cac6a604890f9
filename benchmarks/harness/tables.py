"""A benchmark made of tables, each a race on several shapes."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness import report
from harness.contest import Contest, Row, is_ours
from harness.machine import prepare


class Table(NamedTuple):
    suite: str
    shapes: Mapping[str, Any]
    row: Callable[[Any, Contest], Row]


def add_arguments(
    parser: argparse.ArgumentParser, suites: Sequence[str], peers: Sequence[str]
) -> None:
    parser.add_argument("--only", nargs="+", choices=suites, default=suites)
    parser.add_argument("--shapes", default="", help="only those whose names hold this")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("results"))


def chosen_rows(tables: Mapping[str, Table], options: argparse.Namespace) -> dict[str, list[str]]:
    return {
        title: names
        for title, table in tables.items()
        if table.suite in options.only
        and (names := [name for name in table.shapes if options.shapes in name])
    }


def race(tables: Mapping[str, Table], options: argparse.Namespace) -> dict[str, list[Row]]:
    found = {}
    for title, names in chosen_rows(tables, options).items():
        _, shapes, row = tables[title]
        rows = (
            {"name": name, **row(shapes[name], Contest(options.peers, options.rounds))}
            for name in names
        )
        found[title] = report.collect(title, rows)
    return found


def publish(results: report.Results, path: Path) -> int:
    """Returns the exit status: a failure of ours costs no other row, but fails the run."""
    path.with_suffix(".json").write_text(json.dumps(results, indent=1))
    path.with_suffix(".md").write_text(report.text(results))
    print(f"\n{report.text(results)}")
    return int(any(is_ours(name) for name, _ in report.absences(results)))


def main(
    name: str, description: str | None, tables: Mapping[str, Table], peers: Sequence[str]
) -> int:
    """The whole of a benchmark that has nothing but tables."""
    parser = argparse.ArgumentParser(description=description)
    add_arguments(parser, list(dict.fromkeys(table.suite for table in tables.values())), peers)
    options = parser.parse_args()
    if not chosen_rows(tables, options) or options.rounds < 1:
        parser.error("--shapes must match a row, and --rounds must be positive")
    results = {"machine": prepare(parser, options.out), "curves": {}}
    return publish(results | {"suites": race(tables, options)}, options.out / name)
