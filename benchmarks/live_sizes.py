"""Races the ops whose sizes live on the device, and writes JSON, tables and a plot.

A padded or masked peer works at full capacity, which is all that one graph can do with PyTorch.
An exact peer is given the live size on the host, and so needs a graph for each size.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from live import curves, decode, gemm, packed, report
from live.contest import PEERS, Contest, Row, is_ours
from machine import prepare


class Table(NamedTuple):
    suite: str
    shapes: Mapping[str, Any]
    row: Callable[[Any, Contest], Row]


TABLES = {
    "gemm": Table("gemm", gemm.SHAPES, functools.partial(gemm.row, weight=False)),
    "gemm, b transposed": Table("gemm", gemm.SHAPES, functools.partial(gemm.row, weight=True)),
    "decode": Table("decode", decode.SHAPES, decode.row),
    "packed, forward": Table("packed", packed.SHAPES, functools.partial(packed.row, train=False)),
    "packed, training": Table("packed", packed.SHAPES, functools.partial(packed.row, train=True)),
}
SUITES = ["gemm", "decode", "packed", "curves"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument(
        "--shapes", default="", help='the rows and curves whose names hold this, such as "b8"'
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    tables = {
        title: names
        for title, table in TABLES.items()
        if table.suite in options.only
        and (names := [name for name in table.shapes if options.shapes in name])
    }
    plotted = [
        name for name in curves.CURVES if "curves" in options.only and options.shapes in name
    ]
    if not (tables or plotted) or options.rounds < 1:
        parser.error("--shapes must match a row or a curve, and --rounds must be positive")
    machine = prepare(parser, options.out)
    results: report.Results = {"machine": machine, "suites": {}, "curves": {}}
    contest = functools.partial(Contest, options.peers, options.rounds)
    for title, names in tables.items():
        _, shapes, row = TABLES[title]
        rows = ({"name": name, **row(shapes[name], contest())} for name in names)
        results["suites"][title] = report.collect(title, rows)
    for title in plotted:
        results["curves"][title] = report.collect(
            title, curves.rows(curves.CURVES[title], contest())
        )

    path = options.out / "live_sizes"
    path.with_suffix(".json").write_text(json.dumps(results, indent=1))
    path.with_suffix(".md").write_text(report.text(results))
    print(f"\n{report.text(results)}")
    if plotted:
        report.plot(results, path.with_suffix(".png"))
    # A failure of ours does not cost the other rows, but it does fail the run.
    return int(any(is_ours(name) for name, _ in report.absences(results)))


if __name__ == "__main__":
    sys.exit(main())
