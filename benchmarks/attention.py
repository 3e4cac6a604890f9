"""Races attention against its peers, and writes JSON, a table and a plot."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import overheads
from harness.machine import prepare
from ops.attention import report
from ops.attention.peers import CONTENDERS, DETERMINISTIC, OURS, mode_of
from ops.attention.shapes import IN_BETWEEN, SUITES, Shape, flops
from ops.attention.workloads import Forward, Training, peak_bytes

from torch_vidrial.tuning.timing import Race


def race(
    name: str, shape: Shape, train: bool, contenders: list[str], rounds: int
) -> dict[str, Any]:
    work = (Training if train else Forward)(shape)
    track: Race[str] = Race(sample_milliseconds=10)
    absent, memory = {}, {}
    for contender in contenders:
        try:
            with mode_of(contender):
                # Each contender drops other weights, so each is checked with none dropped.
                attention = CONTENDERS[contender](work.problem._replace(dropout_p=0.0))
                if fault := work.fault(attention):
                    raise AssertionError(f"its result is wrong: {fault}")
                if work.problem.dropout_p:
                    attention = CONTENDERS[contender](work.problem)
                run = functools.partial(work.run, attention)
                track.enter(contender, run)
                memory[contender] = peak_bytes(run)
        except Exception as error:  # a peer may be missing, or refuse a shape in any way
            if contender in (OURS, DETERMINISTIC):
                raise
            absent[contender] = str(error).partition("\n")[0]
    times = track.run(list(memory), rounds)
    print(name, *(f"| {who} {time:.1f} us" for who, time in times.items()), flush=True)
    found = {"microseconds": times, "peak_bytes": memory, "absent": absent}
    return {"name": name, **shape, "flops": flops(shape, train), **found}


def main() -> None:
    peers = [name for name in CONTENDERS if name not in (OURS, DETERMINISTIC)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help='the shapes whose names hold this, such as "d64"'
    )
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--train", action="store_true", help="time the forward and the backward")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--no-overheads", action="store_true", help="leave out the first call and the longest input"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    suites = {
        suite: chosen
        for suite, shapes in SUITES.items()
        if suite in options.suites
        and (chosen := {name: shape for name, shape in shapes.items() if options.only in name})
    }
    if not suites or options.rounds < 1:
        parser.error("--only must match a shape, and --rounds must be positive")
    machine = prepare(parser, options.out)
    contenders = [OURS, *options.peers, *[DETERMINISTIC] * options.train]
    measure_overheads = overheads.of_training if options.train else overheads.of_forward
    results = {
        "machine": machine,
        "train": options.train,
        "overheads": {} if options.no_overheads else measure_overheads(),
        "suites": {
            suite: [
                race(name, shape, options.train, contenders, options.rounds)
                for name, shape in shapes.items()
            ]
            for suite, shapes in suites.items()
        },
    }
    path = options.out / ("training" if options.train else "attention")
    path.with_suffix(".json").write_text(json.dumps(results, indent=1))
    path.with_suffix(".md").write_text(report.text(results))
    print(f"\n{report.text(results)}")
    report.plot(results, [name for name in SUITES if name != IN_BETWEEN], path.with_suffix(".png"))
    report.plot(results, [IN_BETWEEN], path.with_name(f"{path.name}_in_between.png"))


if __name__ == "__main__":
    main()
