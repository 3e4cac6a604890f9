"""A race in which each contender's graph must first replay to the right result."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ops.attention.peers import OURS

from torch_vidrial.tuning.timing import Race

Run = Callable[[], Any]
Judge = Callable[[Any], str | None]  # what is wrong with a result, if anything
Row = dict[str, Any]

# The last word of a peer's name.
PEERS = ("padded", "masked", "exact", "Triton")


def is_ours(name: str) -> bool:
    return name.startswith(OURS)


class Contest:
    def __init__(self, peers: Collection[str], rounds: int) -> None:
        self._peers, self._rounds = peers, rounds
        # Captures are numbered, so that none is freed while the others run: freeing a graph may
        # free the cuBLAS workspace of its stream, which they share.
        self._race: Race[tuple[str, int]] = Race(sample_milliseconds=3)
        self._captures: Counter[str] = Counter()
        self._results: dict[str, Any] = {}  # the tensors that each graph writes
        self._absent: dict[str, str] = {}

    def enter(self, contenders: Mapping[str, Run]) -> None:
        """Captures each, in place of any earlier graph of that name."""
        for name, run in contenders.items():
            if is_ours(name) or name.split()[-1] in self._peers:
                self._capture(name, run)

    def _capture(self, name: str, run: Run) -> None:
        results = self._results  # not self: in a cycle, graphs might be freed during a capture

        def workload() -> None:
            results.pop(name, None)  # so that every call writes to the same memory
            results[name] = run()

        self._absent.pop(name, None)
        self._captures[name] += 1
        try:
            self._race.enter((name, self._captures[name]), workload)
        except Exception as error:  # a peer may be missing, or refuse a shape in any way
            results.pop(name, None)
            self._absent[name] = f"{type(error).__name__}: {error}".partition("\n")[0]

    def _replay(self, names: list[str], rounds: int) -> dict[str, float]:
        times = self._race.run([(name, self._captures[name]) for name in names], rounds)
        return {name: time for (name, _), time in times.items()}

    def run(self, judge: Judge) -> Row:
        """The times of those whose result is right, and why the others have none."""
        right, absent = [], dict(self._absent)
        for name in list(self._results):
            # The graphs share their memory, so a result lasts only until the next one's replay.
            self._replay([name], rounds=1)
            if fault := judge(self._results[name]):
                absent[name] = f"its result is wrong: {fault}"
            else:
                right.append(name)
        return {"microseconds": self._replay(right, self._rounds), "absent": absent}
