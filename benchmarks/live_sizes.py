"""Races the ops whose sizes live on the device, and writes JSON, tables and a plot.

A padded or masked peer works at full capacity, which is all that one graph can do with PyTorch.
An exact peer is given the live size on the host, and so needs a graph for each size.
"""

import argparse
import functools
import sys

from harness import curves, report
from harness.contest import PEERS, Contest
from harness.machine import prepare
from harness.tables import Table, add_arguments, chosen_rows, publish, race
from ops.attention import decode, latent, packed
from ops.matmul import gemm

TABLES = {
    "gemm": Table("gemm", gemm.SHAPES, functools.partial(gemm.row, weight=False)),
    "gemm, b transposed": Table("gemm", gemm.SHAPES, functools.partial(gemm.row, weight=True)),
    "decode": Table("decode", decode.SHAPES, decode.row),
    "latent, 16 heads": Table(
        "latent", latent.BOUND_BY_MEMORY, functools.partial(latent.row, rate="bytes")
    ),
    "latent, 128 heads": Table(
        "latent", latent.BOUND_BY_PRODUCTS, functools.partial(latent.row, rate="flops")
    ),
    "packed, forward": Table("packed", packed.SHAPES, functools.partial(packed.row, train=False)),
    "packed, training": Table("packed", packed.SHAPES, functools.partial(packed.row, train=True)),
}
SUITES = ["gemm", "decode", "latent", "packed", "curves"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, SUITES, PEERS)
    options = parser.parse_args()
    plotted = [
        name for name in curves.CURVES if "curves" in options.only and options.shapes in name
    ]
    if not (chosen_rows(TABLES, options) or plotted) or options.rounds < 1:
        parser.error("--shapes must match a row or a curve, and --rounds must be positive")
    machine = prepare(parser, options.out)
    results: report.Results = {"machine": machine, "suites": race(TABLES, options), "curves": {}}
    for title in plotted:
        rows = curves.rows(curves.CURVES[title], Contest(options.peers, options.rounds))
        results["curves"][title] = report.collect(title, rows)
    status = publish(results, options.out / "live_sizes")
    if plotted:
        report.plot(results, options.out / "live_sizes.png")
    return status


if __name__ == "__main__":
    sys.exit(main())
