"""The results as tables and a plot."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from ops.attention.peers import OURS
from tabulate import tabulate

from harness.contest import Row, is_ours
from harness.curves import CURVES
from torch_vidrial.cli.plotting import new_axes

Results = dict[str, Any]
_RATES = {"flops": ("TFLOP/s", ".0f"), "bytes": ("TB/s", ".2f")}


def _order(name: str) -> tuple[bool, str]:
    return not is_ours(name), name.lower()


def _names(rows: list[Row]) -> list[str]:
    return sorted({name for row in rows for name in row["microseconds"]}, key=_order)


def _ratio(row: Row, name: str) -> float | None:
    times = row["microseconds"]
    return times[name] / times[OURS] if name in times and OURS in times else None


def line(row: Row) -> str:
    parts = [f"{name} {row['microseconds'][name]:.1f} us" for name in _names([row])]
    parts += [f"{name} is absent: {reason}" for name, reason in row["absent"].items()]
    return " | ".join([row["name"], *parts])


def collect(title: str, rows: Iterable[Row]) -> list[Row]:
    print(f"\n{title}", flush=True)
    found = []
    for row in rows:
        print(line(row), flush=True)
        found.append(row)
        torch.cuda.empty_cache()  # each race has a memory pool and a stream of its own
    return found


def _suite_table(title: str, rows: list[Row]) -> str:
    others = [name for name in _names(rows) if name != OURS]
    work = next(key for key in _RATES if key in rows[0])
    lines, counted = [], [row for row in rows if row.get("in_mean", True)]
    for row in rows:
        time = row["microseconds"].get(OURS)
        label = row["name"] + ("" if row in counted else " (not in the mean)")
        rate = row[work] / time / 1e6 if time else None
        lines.append([label, time, rate, *(_ratio(row, name) for name in others)])
    columns = [[x for row in counted if (x := _ratio(row, name))] for name in others]
    means = [statistics.geometric_mean(column) if column else None for column in columns]
    lines.append(["geometric mean", None, None, *means])
    unit, rate_format = _RATES[work]
    headers = [title, "us", unit, *(f"x {name}" for name in others)]
    formats = ["", ".1f", rate_format, *[".2f"] * len(others)]
    return tabulate(lines, headers, "github", floatfmt=formats, missingval="-")


def _curve_table(title: str, rows: list[Row]) -> str:
    names = _names(rows)
    lines = [[row["name"], *map(row["microseconds"].get, names)] for row in rows]
    return tabulate(lines, [f"{title}, us", *names], "github", floatfmt=".1f", missingval="-")


def absences(results: Results) -> dict[tuple[str, str], list[str]]:
    """By contender and reason, the table of each row that it is absent from."""
    found: dict[tuple[str, str], list[str]] = {}
    for title, rows in (results["suites"] | results["curves"]).items():
        for row in rows:
            for name, reason in row["absent"].items():
                found.setdefault((name, reason), []).append(title)
    return found


def text(results: Results) -> str:
    parts = [", ".join(results["machine"].values())]
    if results["suites"]:
        parts.append(
            f'"x NAME" is that contender\'s time over that of {OURS}, which is under "us".'
        )
    parts += [_suite_table(title, rows) for title, rows in results["suites"].items()]
    parts += [_curve_table(title, rows) for title, rows in results["curves"].items()]
    for (name, reason), titles in absences(results).items():
        where = ", ".join(f'{count} of "{title}"' for title, count in Counter(titles).items())
        parts.append(f"{name} is absent from rows ({where}): {reason}")
    return "\n\n".join(parts) + "\n"


def _style(name: str) -> dict[str, Any]:
    """A role looks the same in each panel."""
    if name.endswith("exact"):
        return {"label": f"{name}, a graph for each size", "color": "black", "linestyle": ":"}
    colours = {OURS: "C0", f"{OURS} key mask": "C9", "Triton": "C1"}
    return {"label": f"{name}, one graph", "color": colours.get(name, "C7")}


def plot(results: Results, path: Path) -> None:
    curves = results["curves"]
    figure = new_axes(6 * len(curves), 4.5).figure
    figure.clear()
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (title, rows) in zip(panels, curves.items(), strict=True):
        for name in _names(rows):
            times = [row["microseconds"].get(name, math.nan) for row in rows]
            axes.plot([row["size"] for row in rows], times, marker=".", **_style(name))
        axes.set(title=title, xlabel=CURVES[title].axis, ylabel="microseconds")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.suptitle(f"Time against live size in bfloat16, {results['machine']['gpu']}")
    figure.savefig(path, dpi=120)
