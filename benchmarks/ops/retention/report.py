"""The results as tables and a plot."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.contest import Row
from tabulate import tabulate

from ops.attention.peers import OURS
from ops.retention import triton_peer
from ops.retention.contexts import PEERS, SOFTMAX
from ops.retention.steps import COPY
from ops.retention.work import HEAD_SIZE, HEADS, PASSES, TOKENS
from torch_vidrial.cli.plotting import new_axes

Results = dict[str, Any]
_LABELS = {
    OURS: f"{OURS} Power Retention",
    triton_peer.NAME: "Triton Power Retention",
    SOFTMAX: "cuDNN softmax attention",
}


def _time(row: Row, name: str = OURS) -> float:
    """In microseconds. NaN if the contender is absent, which leaves a gap in a table or a curve."""
    return row["microseconds"].get(name, math.nan)


def _table(lines: list[list[Any]], columns: dict[str, str]) -> str:
    cells = [[None if isinstance(x, float) and math.isnan(x) else x for x in xs] for xs in lines]
    return tabulate(cells, list(columns), "github", floatfmt=[*columns.values()], missingval="-")


def _by_pass(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: PASSES.index(row["pass"]))


def _contexts_table(rows: list[Row], results: Results) -> str:
    lines = [
        [row["name"], _time(row) / 1e3, row["tokens"] / _time(row)]
        + [x for peer in PEERS for x in (_time(row, peer) / 1e3, _time(row, peer) / _time(row))]
        for row in _by_pass(rows)
    ]
    columns = {f"{TOKENS:,} tokens": "", "ms": ".2f", "M tokens/s": ".1f"}
    columns |= {title: ".2f" for peer in PEERS for title in (f"{peer} ms", f"x {peer}")}
    return _table(lines, columns)


def _lengths_table(rows: list[Row], results: Results) -> str:
    lines = []
    for row in _by_pass(rows):
        time, peak, tokens = _time(row), row["peak_bytes"] or math.nan, row["tokens"]
        lines.append([row["name"], time / 1e3, 1e3 * time / tokens, peak / 1024 / tokens])
    columns = {"ms": ".2f", "ns a token": ".1f", "peak KiB a token, beyond the inputs": ".2f"}
    return _table(lines, {"batch 1": ""} | columns)


def _shares(row: Row, results: Results) -> dict[str, float]:
    rate = 1e6 * row["bytes"] / _time(row)
    return {
        "of a copy": _time(row, COPY) / _time(row),
        "of nominal": rate / results["nominal_bytes_per_second"],
    }


def _steps_table(rows: list[Row], results: Results) -> str:
    lines = [
        [row["name"], _time(row), row["bytes"] / _time(row) / 1e6, *_shares(row, results).values()]
        for row in rows
    ]
    nominal = f"of the nominal {results['nominal_bytes_per_second'] / 1e12:.2f} TB/s"
    columns = {"us": ".1f", "TB/s": ".2f", "of a copy": ".0%", nominal: ".0%"}
    return _table(lines, {"decode step": ""} | columns)


_TABLES: dict[str, Callable[[list[Row], Results], str]] = {
    "contexts": _contexts_table,
    "lengths": _lengths_table,
    "steps": _steps_table,
}


def table(section: str, results: Results) -> str:
    rows = results["sections"][section]
    absences = [
        f"{name} is absent from {row['name']}: {reason}"
        for row in rows
        for name, reason in row["absent"].items()
    ]
    return "\n\n".join([_TABLES[section](rows, results), *absences])


def agreement(differences: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {difference:.2%}" for name, difference in differences.items())
    return f"Relative differences from {triton_peer.NAME}: {parts}."


def text(results: Results) -> str:
    parts = [
        ", ".join(results["machine"].values()),
        f"Gated, of degree 2, in bfloat16, with {HEADS} heads of {HEAD_SIZE}. "
        f'"x NAME" is that contender\'s time over that of {OURS}.',
        *(table(section, results) for section in results["sections"]),
    ]
    if "differences" in results:
        parts.append(agreement(results["differences"]))
    return "\n\n".join(parts + results["notes"]) + "\n"


def _length_axis(axes: Any, lengths: list[int], label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()
    axes.set(xlabel=label, ylim=(0, 1.15 * axes.get_ylim()[1]))
    axes.grid(alpha=0.3)


def _plot_contexts(axes: Any, rows: list[Row], name: str) -> None:
    rows = [row for row in rows if row["pass"] == name]
    contexts = [row["context"] for row in rows]
    for index, (contender, label) in enumerate(_LABELS.items()):
        if any(contender in row["microseconds"] for row in rows):
            rates = [row["tokens"] / _time(row, contender) for row in rows]
            axes.plot(contexts, rates, marker="o", color=f"C{index}", label=label)
    axes.set(title=f"{name}, {TOKENS:,} tokens in all", ylabel="million tokens a second")
    _length_axis(axes, contexts, "context")


def _plot_lengths(axes: Any, rows: list[Row]) -> None:
    for name, style in zip(PASSES, ("-", "--"), strict=True):
        own = [row for row in rows if row["pass"] == name]
        lengths = [row["tokens"] for row in own]
        times = [1e3 * _time(row) / row["tokens"] for row in own]
        axes.plot(lengths, times, marker="o", color="C0", linestyle=style, label=name)
    axes.set(title=f"{OURS} on one sequence", ylabel="nanoseconds a token")
    _length_axis(axes, lengths, "length")


def _plot_steps(axes: Any, rows: list[Row], results: Results) -> None:
    shares = [_shares(row, results) for row in rows]
    for offset, name in zip((-0.2, 0.2), shares[0], strict=True):
        places = [index + offset for index in range(len(rows))]
        axes.barh(places, [100 * share[name] for share in shares], 0.4, label=name)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize="small")
    axes.invert_yaxis()
    axes.set(title=f"{OURS} decode step", xlabel="memory bandwidth, %")


def plot(results: Results, path: Path) -> None:
    sections = results["sections"]
    layout = [list(PASSES)] * ("contexts" in sections)
    if others := [name for name in ("lengths", "steps") if name in sections]:
        layout.append([others[0], others[-1]])
    figure = new_axes(12, 4.5 * len(layout)).figure
    figure.clear()
    for name, axes in figure.subplot_mosaic(layout).items():
        if name in PASSES:
            _plot_contexts(axes, sections["contexts"], name)
        elif name == "lengths":
            _plot_lengths(axes, sections[name])
        else:
            _plot_steps(axes, sections[name], results)
        axes.legend()
    heads = f"{HEADS} heads of {HEAD_SIZE}"
    figure.suptitle(f"Gated Power Retention, {heads} in bfloat16, {results['machine']['gpu']}")
    figure.savefig(path, dpi=120)
