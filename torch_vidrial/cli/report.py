"""A sweep as a line, a table and a plot."""

import math
from pathlib import Path

from tabulate import tabulate

from torch_vidrial.cli.plotting import new_axes
from torch_vidrial.tuning import space
from torch_vidrial.tuning.sweep import Outcome, Sweep


def failures(result: Sweep) -> list[Outcome]:
    return [outcome for outcome in result.outcomes if math.isinf(outcome.microseconds)]


def summary(result: Sweep, seconds: float) -> str:
    count = f"{len(result.outcomes)} configs in {seconds:.0f} s, {len(failures(result))} failed"
    if result.record is None:
        return f"{count}. None works."
    best = result.record.microseconds
    peers = "".join(f", {time / best:.2f}x {name}" for name, time in result.peers.items())
    return f"{count}\n  best: {space.label(result.record.tuning)}\n  {best:.1f} us{peers}"


def table(result: Sweep) -> str:
    """A config's time is from the last heat that it reached. Peers run in the final."""
    rows = [
        [
            *outcome.tuning.values(),
            outcome.microseconds if outcome.heats else None,
            outcome.heats or None,
            f"{outcome.status}: {outcome.detail}" if outcome.detail else outcome.status,
        ]
        for outcome in result.outcomes
    ]
    lines = [tabulate(rows, [*result.outcomes[0].tuning, "us", "heats", ""], floatfmt=".1f")]
    lines += [f"{name}: {time:.1f} us" for name, time in result.peers.items()]
    lines += [f"{name} did not run: {why}" for name, why in result.absent_peers.items()]
    return "\n".join(lines)


def plot(result: Sweep, title: str, path: Path) -> None:
    timed = [outcome for outcome in result.outcomes if outcome.heats]
    axes = new_axes(11, 2 + 0.14 * len(timed))
    best = result.outcomes[0].tuning
    labels = [
        space.label({k: v for k, v in outcome.tuning.items() if v != best[k]}) or "the winner"
        for outcome in timed
    ]
    colours = ["tab:blue" if outcome.status == "ok" else "tab:gray" for outcome in timed]
    axes.barh(range(len(timed)), [o.microseconds for o in timed], color=colours, tick_label=labels)
    for number, (name, time) in enumerate(result.peers.items(), 1):
        axes.axvline(time, color=f"C{number}", label=name)
    if result.peers:
        axes.legend(loc="upper right")
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.tick_params(axis="y", labelsize=7)
    axes.set(xlabel="microseconds (grey: spills)", ylabel="differences from the winner")
    axes.figure.suptitle(f"{title}\n{space.label(best)}", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path)
