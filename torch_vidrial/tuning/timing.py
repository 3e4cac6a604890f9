"""Timing by CUDA-graph replay, with the contenders taking turns in shuffled order.

The chip is power-limited and slows as it warms, so whatever always ran first would always win.
"""

import math
import random
import statistics
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)

_MOST_CALLS = 200


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Race(Generic[Name]):
    """A sample is one replay of as many calls as fill `sample_milliseconds`."""

    def __init__(self, sample_milliseconds: float = 2.0) -> None:
        self._sample_milliseconds = sample_milliseconds
        self._graphs: dict[Name, tuple[torch.cuda.CUDAGraph, int]] = {}
        # A graph holds only addresses, so each workload must keep its tensors alive.
        self._workloads: list[Callable[[], object]] = []
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._shuffler = random.Random()  # the caller's random state is not ours to use

    def enter(self, name: Name, workload: Callable[[], object]) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            workload()
            start = _event()
            workload()
            end = _event()
            end.synchronize()
            once = max(start.elapsed_time(end), 1e-3)
            calls = min(math.ceil(self._sample_milliseconds / once), _MOST_CALLS)

            # Not torch.cuda.graph, which empties the allocator's cache for every capture.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                for _ in range(calls):
                    workload()
            finally:
                graph.capture_end()
        graph.replay()  # the first replay uploads the graph
        torch.cuda.synchronize()
        self._graphs[name] = graph, calls
        self._workloads.append(workload)

    def run(
        self, names: list[Name], rounds: int, before: Callable[[Name], None] | None = None
    ) -> Mapping[Name, float]:
        """Median microseconds a call. `before` hears of each sample once the last has ended."""
        events: dict[Name, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in names}
        for _ in range(rounds):
            for name in self._shuffler.sample(names, len(names)):
                if before:
                    torch.cuda.synchronize()
                    before(name)
                start = _event()
                self._graphs[name][0].replay()
                events[name].append((start, _event()))
        torch.cuda.synchronize()
        return {
            name: 1e3
            * statistics.median(a.elapsed_time(b) for a, b in pairs)
            / self._graphs[name][1]
            for name, pairs in events.items()
        }
