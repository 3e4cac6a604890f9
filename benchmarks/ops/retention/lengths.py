"""Ours alone on one sequence, whose time and memory per token should not grow with its length."""

import functools
from collections.abc import Callable, Iterator

import torch
from harness.contest import Contest, Row

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.attention.workloads import peak_bytes
from ops.retention.work import PASSES, Work, not_finite

LENGTHS = tuple(1 << power for power in range(16, 21))


def _row(run: Callable[[], object], contest: Contest) -> Row:
    contest.enter({OURS: run})
    row = contest.run(not_finite)
    del contest
    torch.cuda.empty_cache()  # the graph's pool, and the blocks of its stream
    return row | {"peak_bytes": peak_bytes(run) if row["microseconds"] else None}


def rows(new_contest: Callable[[], Contest]) -> Iterator[Row]:
    for length in LENGTHS:
        work = Work(1, length)
        for name in PASSES:
            run = functools.partial(getattr(work, name), tv.power_retention)
            row = {"name": f"{name}, length {length:,}", "pass": name, "tokens": length}
            yield row | _row(run, new_contest())
