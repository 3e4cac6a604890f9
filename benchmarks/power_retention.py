"""Races Power Retention, and writes JSON, tables and a plot.

contexts: against cuDNN's causal softmax attention and the `retention` package's Triton kernels.
lengths: one sequence of up to a million tokens. steps: the decode step's memory bandwidth.
"""

# This file cannot be called retention.py, which would hide the package of that name.

import argparse
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.contest import Contest, Row, is_ours
from harness.machine import prepare
from harness.report import collect
from ops.retention import contexts, lengths, report, steps, triton_peer
from ops.retention.work import TOKENS

SECTIONS = "steps", "lengths", "contexts"  # the peers come last, in case one breaks the process
_NOT_INSTALLED = f"The {triton_peer.NAME} peer needs a package: pip install retention==1.0.7"


def ready_peers(options: argparse.Namespace, results: report.Results) -> list[str]:
    """The peers asked for, less the Triton one if it cannot run. Checks ours against that one."""
    if triton_peer.NAME not in options.peers:
        return options.peers
    note = _NOT_INSTALLED
    if version := triton_peer.version():
        results["machine"]["peer"] = version
        try:
            triton_peer.compile_kernels(options.contexts)
            triton_peer.tune(options.contexts)
            results["differences"] = contexts.differences_from_triton(options.contexts)
            print(report.agreement(results["differences"]), flush=True)
            return options.peers
        except Exception as error:  # a peer may fail in any way
            note = f"The comparison with {triton_peer.NAME} failed: {error!r}"
    print(note, flush=True)
    results["notes"].append(note)
    return [name for name in options.peers if name != triton_peer.NAME]


def rows_of(section: str, options: argparse.Namespace, results: report.Results) -> Iterator[Row]:
    if section == "steps":
        return steps.rows(functools.partial(Contest, [steps.COPY], options.rounds))
    if section == "lengths":
        return lengths.rows(functools.partial(Contest, [], options.rounds))
    peers = ready_peers(options, results)
    return contexts.rows(options.contexts, functools.partial(Contest, peers, options.rounds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--contexts", nargs="+", type=int, default=contexts.CONTEXTS)
    parser.add_argument("--peers", nargs="*", choices=contexts.PEERS, default=contexts.PEERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument(
        "--warm-up",
        choices=("compile", "tune"),
        help="only compile the Triton peer, which leaves the GPU free, or compile and tune it",
    )
    options = parser.parse_args()
    options.contexts = sorted(set(options.contexts))
    if options.rounds < 1 or any(n < 1 or TOKENS % n for n in options.contexts):
        parser.error(f"--rounds must be positive, and each of --contexts must divide {TOKENS:,}")
    machine = prepare(parser, options.out)
    if options.warm_up:
        if not triton_peer.version():
            parser.error(_NOT_INSTALLED)
        triton_peer.compile_kernels(options.contexts)
        if options.warm_up == "tune":
            triton_peer.tune(options.contexts)
        return 0

    results: report.Results = {"machine": machine, "sections": {}, "notes": []}
    results["nominal_bytes_per_second"] = steps.nominal_bytes_per_second()
    path = options.out / "power_retention"
    for section in (name for name in SECTIONS if name in options.only):
        results["sections"][section] = collect(section, rows_of(section, options, results))
        path.with_suffix(".json").write_text(json.dumps(results, indent=1))
        path.with_suffix(".md").write_text(report.text(results))
        print(f"\n{report.table(section, results)}\n", flush=True)
    report.plot(results, path.with_suffix(".png"))
    # A failure of ours does not cost the other rows, but it does fail the run.
    found = [row for rows in results["sections"].values() for row in rows]
    return int(any(is_ours(name) for row in found for name in row["absent"]))


if __name__ == "__main__":
    sys.exit(main())
