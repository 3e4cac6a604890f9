"""Races tv.flex_attention against compiled FlexAttention, and writes JSON and tables."""

import argparse
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from harness.machine import prepare
from harness.tables import Table, add_arguments, chosen_rows, publish, race
from ops.attention.peers import OURS
from ops.flex_attention import rows
from ops.flex_attention.variants import NAMES

_VARIANTS = {name: name for name in NAMES}
TABLES = {
    "forward": Table("forward", _VARIANTS, partial(rows.row, train=False)),
    "training": Table("training", _VARIANTS, partial(rows.row, train=True)),
    "finding blocks": Table("blocks", {f"n{n}": n for n in (32768, 131072)}, rows.finding_row),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, ["forward", "training", "blocks"], list(rows.BACKENDS))
    options = parser.parse_args()
    if not (chosen := chosen_rows(TABLES, options)) or options.rounds < 1:
        parser.error("--shapes must match a row, and --rounds must be positive")
    results = {"machine": prepare(parser, options.out), "curves": {}}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for title, contender in itertools.product(("training", "forward"), (*options.peers, OURS)):
            for name in chosen.get(title, ()):
                pool.submit(rows.compile_ahead, name, contender, title == "training")
    return publish(results | {"suites": race(TABLES, options)}, options.out / "flex_attention")


if __name__ == "__main__":
    sys.exit(main())
