"""The attention benchmark's results as a table and a plot."""

import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ops.attention.peers import DETERMINISTIC, OURS
from torch_vidrial.cli.plotting import new_axes

Results = dict[str, Any]
_BEST = "the best peer"


def _present_peers(rows: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row["microseconds"])
    return [name for name in names if name != OURS]


def _speedup(row: dict[str, Any], peer: str) -> float | None:
    times = dict(row["microseconds"])
    if theirs := [time for name, time in times.items() if name not in (OURS, DETERMINISTIC)]:
        times[_BEST] = min(theirs)
    return times[peer] / times[OURS] if peer in times else None


def _teraflops(row: dict[str, Any], name: str) -> float | None:
    time = row["microseconds"].get(name)
    return row["flops"] / time / 1e6 if row["flops"] and time else None


def _memory(rows: list[dict[str, Any]]) -> dict[str, float]:
    peaks = [row["peak_bytes"] for row in rows]
    return {
        f"peak memory over {peer}'s, at most": max(p[OURS] / p[peer] for p in peaks if peer in p)
        for peer in _present_peers(rows)
        if peer != DETERMINISTIC
    }


def _suite_table(suite: str, rows: list[dict[str, Any]]) -> str:
    peers = _present_peers(rows)
    if len(set(peers) - {DETERMINISTIC}) > 1:
        peers.append(_BEST)
    lines = [
        [
            row["name"],
            row["microseconds"][OURS],
            _teraflops(row, OURS),
            *(_speedup(row, peer) for peer in peers),
        ]
        for row in rows
    ]
    columns = [[x for row in rows if (x := _speedup(row, peer))] for peer in peers]
    lines.append(["geometric mean", None, None, *map(statistics.geometric_mean, columns)])
    headers = [suite, "us", "TFLOP/s", *(f"x {peer}" for peer in peers)]
    formats = ["", ".1f", ".0f", *[".2f"] * len(peers)]
    return tabulate(lines, headers, "github", floatfmt=formats, missingval="-")


def text(results: Results) -> str:
    parts = [", ".join(results["machine"].values())]
    parts += [_suite_table(suite, rows) for suite, rows in results["suites"].items()]
    rows = [row for suite in results["suites"].values() for row in suite]
    overheads = results["overheads"] | _memory(rows)
    parts.append(tabulate(overheads.items(), ["overhead", ""], "github", floatfmt=".4g"))
    reasons: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer, reason in row["absent"].items():
            reasons.setdefault((peer, reason), []).append(row["name"])
    for (peer, reason), names in reasons.items():
        where = "everywhere" if len(names) == len(rows) else "from " + ", ".join(names)
        parts.append(f"{peer} is absent {where}: {reason}")
    return "\n\n".join(parts) + "\n"


def plot(results: Results, suites: list[str], path: Path) -> None:
    rows = [row for suite in suites for row in results["suites"].get(suite, []) if row["flops"]]
    if not rows:
        return
    names = [OURS, *(peer for peer in _present_peers(rows) if peer != DETERMINISTIC)]
    axes, width = new_axes(3 + 0.36 * len(rows), 5), 0.8 / len(names)
    for number, name in enumerate(names):
        rates = [_teraflops(row, name) or 0 for row in rows]
        axes.bar([x + number * width for x in range(len(rows))], rates, width, label=name)
    centres = [x + 0.4 - width / 2 for x in range(len(rows))]
    axes.set_xticks(centres, [row["name"] for row in rows], rotation=60, ha="right")
    what = "forward and backward" if results["train"] else "forward"
    axes.set(ylabel="TFLOP/s", title=f"Attention {what} in bfloat16, {results['machine']['gpu']}")
    axes.margins(x=0.01, y=0.15)
    axes.legend(ncols=len(names), loc="upper left")
    axes.figure.savefig(path)
