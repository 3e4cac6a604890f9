"""Races the back ends of transformers on whole models: time and peak memory, eager and compiled."""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from harness.machine import prepare
from tabulate import tabulate
from transformers.modeling_layers import GradientCheckpointingLayer
from whole_models.works import WORKS, Step, Work

from torch_vidrial import settings
from torch_vidrial.integrations.transformers import NAME as OURS

PEERS = "sdpa", "flex_attention"
_MOST_WARMING_SECONDS = 100
_WARMING_PROCESSES = 8  # as many as fit 80 GB
_LARGEST_DIFFERENCE = 0.2
Row = dict[str, Any]


def _free_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _built(work: Work, mode: str, layers: int | None = None) -> tuple[Any, Step]:
    config = work.config()
    config.num_hidden_layers = layers or config.num_hidden_layers
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = work.model_class.from_config(config, dtype=torch.bfloat16).eval()
    if mode == "compiled" and not work.compiles_itself:
        torch.compiler.config.recompile_limit = 64
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.compile()
    return model, work.step(model)


def _fill_caches(title: str, mode: str, name: str) -> None:
    """One layer compiles all that the others will. What fails here fails again in the race."""
    work = WORKS[title]
    with contextlib.suppress(Exception):
        model, step = _built(work, mode, None if work.compiles_itself else 1)
        model.set_attn_implementation(name)
        for turn in range(work.warm_ups):
            step(turn)
    model = step = None  # type: ignore[assignment]
    _free_memory()


def _fill_caches_in_parallel(jobs: list[tuple[str, str, str]]) -> None:
    slow_first = sorted(jobs, key=lambda job: (not WORKS[job[0]].compiles_itself, job[1]))
    with multiprocessing.get_context("spawn").Pool(_WARMING_PROCESSES) as pool:
        pool.starmap_async(_fill_caches, slow_first, chunksize=1).wait(_MOST_WARMING_SECONDS)


def _kernels() -> int:
    return len(list(settings.cache_dir().glob("kernels/*.zip")))


def _race(work: Work, mode: str, names: list[str]) -> dict[str, Row]:
    model, step = _built(work, mode)
    rows: dict[str, Row] = {name: {"seconds": [], "bytes": 0, "compiles": 0} for name in names}
    results = {}
    for name in names:
        try:
            model.set_attn_implementation(name)
            results[name] = [step(turn) for turn in range(work.warm_ups)][-1]
        except Exception as error:
            if name == OURS:
                raise
            rows[name] = {"error": f"{type(error).__name__}: {str(error)[:200]}"}
    expected = results.get("sdpa")
    for name, result in results.items():
        if expected is not None and result is not None:
            difference = ((result - expected).float().norm() / expected.float().norm()).item()
            rows[name]["difference"] = difference

    for turn in range(2, 2 + work.turns):
        for name in random.sample(list(results), len(results)):
            model.set_attn_implementation(name)
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            kernels, start = _kernels(), time.perf_counter()
            step(turn)
            torch.cuda.synchronize()
            rows[name]["seconds"].append(time.perf_counter() - start)
            rows[name]["bytes"] = max(rows[name]["bytes"], torch.cuda.max_memory_allocated())
            rows[name]["compiles"] += _kernels() - kernels
    return rows


def _line(rows: dict[str, Row], peers: list[str]) -> list[Any]:
    """A speed-up is the median over the turns, for each has inputs of its own."""
    ours = rows[OURS]
    speedups = [
        statistics.median(
            a / b for a, b in zip(rows[peer]["seconds"], ours["seconds"], strict=True)
        )
        if "seconds" in rows[peer]
        else None
        for peer in peers
    ]
    peaks = [row["bytes"] / 1e9 if "bytes" in row else None for row in rows.values()]
    return [1e3 * statistics.median(ours["seconds"]), *speedups, *peaks, ours["compiles"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="works whose names hold one of these"
    )
    parser.add_argument(
        "--modes", nargs="+", choices=(modes := ("eager", "compiled")), default=modes
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    machine, names = prepare(parser, options.out), [OURS, *options.peers]
    races = [
        (title, mode)
        for title, work in WORKS.items()
        for mode in work.modes
        if mode in options.modes and any(part in title for part in options.only)
    ]
    _fill_caches_in_parallel([(*race, name) for race in races for name in names])

    os.environ["TORCH_VIDRIAL_COMPILE_WORKERS"] = "0"  # or guessed kernels could take the cores
    heads = ["work", "mode", "ms", *(f"x {peer}" for peer in options.peers)]
    heads += [*(f"GB, {name}" for name in names), "kernels compiled while timed"]
    lines, results = [], {}
    for title, mode in races:
        rows = results[f"{title}, {mode}"] = _race(WORKS[title], mode, names)
        lines.append([title, mode, *_line(rows, options.peers)])
        print(tabulate(lines[-1:], tablefmt="plain", floatfmt=".2f", missingval="-"), flush=True)
        (options.out / "models.json").write_text(json.dumps({**machine, **results}, indent=1))
        _free_memory()
    table = tabulate(lines, heads, "github", floatfmt=".2f", missingval="-")
    text = f"{', '.join(machine.values())}\n\n{table}\n"
    (options.out / "models.md").write_text(text)
    print(f"\n{text}")
    wrong = [
        f"{race}: {name}"
        for race, rows in results.items()
        for name, row in rows.items()
        if not row.get("difference", 0) < _LARGEST_DIFFERENCE
    ]
    if wrong:
        raise SystemExit(f"these differ from sdpa: {wrong}")


if __name__ == "__main__":
    main()
