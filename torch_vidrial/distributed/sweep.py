"""Timing the strategies, and choosing one so that all ranks agree."""

import dataclasses
import functools
import platform
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_vidrial import jit
from torch_vidrial.distributed.problems import Problem
from torch_vidrial.distributed.ranks import Ranks
from torch_vidrial.jit.call import Call, tensors_in
from torch_vidrial.tuning import records, space
from torch_vidrial.tuning.records import Record

# Raise it when a change to a strategy outdates the records.
REVISION = "1"


class Sweep(NamedTuple):
    """The same on every rank."""

    strategy: str
    microseconds: dict[str, float]  # of each valid strategy
    record: Record


def _workload(problem: Problem, strategy: str) -> Callable[[], None]:
    """On leaves of its own, so that the caller's graph and gradients stay as they are."""
    trains = problem.trains
    tensors = [
        x if x is None else x.detach().requires_grad_(trains and x.requires_grad)
        for x in problem.tensors.values()
    ]

    def run() -> None:
        out = problem.strategies[strategy].run(*tensors)[0]
        if trains:
            leaves = [x for x in tensors_in(tensors) if x.requires_grad]
            torch.autograd.grad(out, leaves, out.detach())

    return run


def _race(ranks: Ranks, problem: Problem, rounds: int) -> dict[str, float]:
    """For each strategy, the median over the rounds of the slowest rank's microseconds."""
    device = tensors_in(list(problem.tensors.values()))[0].device
    workloads = {name: _workload(problem, name) for name in problem.valid()}
    samples: dict[str, list[float]] = {name: [] for name in workloads}
    shuffler = random.Random(0)  # the same order on every rank
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for _ in range(1 + rounds):
            for name in shuffler.sample(list(workloads), len(workloads)):
                start = time.perf_counter()
                workloads[name]()
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                # This also makes the ranks start the next one together.
                samples[name] += ranks.largest([time.perf_counter() - start], torch.float64)
    # The first round compiles the kernels.
    return {name: round(1e6 * statistics.median(x[1:]), 2) for name, x in samples.items()}


class Chooser:
    """The first rank's records decide, since the ranks' caches may differ."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._chosen: dict[str, str] = {}

    def choose(self, problem: Problem) -> str:
        valid = problem.valid()
        if len(valid) == 1:
            return valid[0]
        blank = self._blank_record(problem)
        if (key := repr(blank.key())) not in self._chosen:
            stored = records.stored() if self._ranks.own == 0 else []
            winners = (r.tuning.get("strategy") for r in stored if r.key() == blank.key())
            own = next((name for name in winners if name in valid), valid[0])
            self._chosen[key] = self._ranks.gather_objects(own)[0]
        return self._chosen[key]

    def sweep(self, problem: Problem, rounds: int) -> Sweep:
        times = _race(self._ranks, problem, rounds)
        winner = min(times, key=times.__getitem__)
        record = dataclasses.replace(
            self._blank_record(problem),
            tuning={"strategy": winner},
            microseconds=times[winner],
            measured=records.now(),
        )
        if self._ranks.own == 0:
            records.save(record)
        self._chosen[repr(record.key())] = winner
        return Sweep(winner, times, self._ranks.gather_objects(record)[0])

    @functools.cached_property
    def _cluster(self) -> tuple[str, str, dict[str, Any]]:
        """The first rank's GPU and architecture, and what else of the mesh decides the speed."""
        ranks, model, arch = self._ranks, "cpu", "cpu"
        if ranks.mesh.device_type == "cuda":
            gpu = jit.target_of(torch.cuda.current_device())
            model, arch = gpu.model, gpu.arch
        models, arches, hosts = zip(
            *ranks.gather_objects((model, arch, platform.node())), strict=True
        )
        backend = dist.get_backend(ranks.mesh.get_group())
        mesh = dict(ranks=ranks.count, hosts=len(set(hosts)), backend=backend, layout=ranks.layout)
        return models[0], arches[0], mesh

    def _blank_record(self, problem: Problem) -> Record:
        model, arch, mesh = self._cluster
        return Record(
            kernel=f"vidrial::context_parallel_{problem.name}",
            revision=REVISION,
            gpu=model,
            arch=arch,
            spec=space.fields_of(mesh | problem.spec | {"backward": problem.trains}),
            bucket=Call(None, sizes=problem.sizes).bucket(),
            tuning={},
            microseconds=0.0,
            complete=True,
            measured="",
        )
