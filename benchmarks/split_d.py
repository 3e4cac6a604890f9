"""Races attention with wide heads, and in float32, against PyTorch's default back end."""

import argparse
import sys

from harness import tables
from harness.machine import prepare
from ops.attention.split_d import PEER, SUITES, TABLES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    tables.add_arguments(parser, SUITES, [PEER])
    options = parser.parse_args()
    if not tables.chosen_rows(TABLES, options) or options.rounds < 1:
        parser.error("--only and --shapes must match a row, and --rounds must be positive")
    machine = prepare(parser, options.out)
    results = {"machine": machine, "suites": tables.race(TABLES, options), "curves": {}}
    return tables.publish(results, options.out / "split_d")


if __name__ == "__main__":
    sys.exit(main())
