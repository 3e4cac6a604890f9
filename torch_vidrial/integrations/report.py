"""`tv.report`: prints which calls ran on our kernels, which did not, and why."""

import collections
import contextlib
from collections.abc import Iterator

from torch_vidrial.integrations import patch
from torch_vidrial.runtime import reporting


def _table(counts: collections.Counter[reporting.Calls]) -> str:
    from tabulate import tabulate  # not at the top, or every import of the package would load it

    ours = sum(count for calls, count in counts.items() if calls.reason is None)
    summary = f"torch_vidrial: {ours} of {counts.total()} calls ran on its kernels"
    lines = [
        [count, op, caller, "PyTorch" if reason else "vidrial", reason]
        for (op, caller, reason), count in counts.items()
    ]
    heads = ["calls", "of", "from", "ran on", "because"]
    return f"{summary}\n{tabulate(lines, heads, disable_numparse=True)}" if lines else summary


@contextlib.contextmanager
def report() -> Iterator[None]:
    """Covers our ops, SDPA and convolutions in every thread, and prints when the block ends."""
    counts: collections.Counter[reporting.Calls] = collections.Counter()
    with patch.watching():
        reporting.sessions.append(counts)
        try:
            yield
        finally:
            reporting.sessions[:] = [x for x in reporting.sessions if x is not counts]
            print(_table(counts))
