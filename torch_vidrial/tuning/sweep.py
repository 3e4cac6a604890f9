"""Compiles, checks and times a kernel's configs on one call."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from torch_vidrial import jit
from torch_vidrial.tuning import selection, space
from torch_vidrial.tuning.definition import Definition
from torch_vidrial.tuning.records import Record, now
from torch_vidrial.tuning.timing import Race
from torch_vidrial.tuning.trial import Trial

Status = Literal["ok", "spills", "wrong", "does not compile", "does not launch", "faults", "hangs"]

# Each heat is (contenders, rounds). Losers drop out after few samples, and finalists get many.
_HEATS = ((None, 2), (12, 5), (4, 15))


@dataclass
class Outcome:
    tuning: dict[str, Any]
    status: Status
    detail: str = ""
    microseconds: float = math.inf
    heats: int = 0  # times from different heats are not comparable: the chip warms up


@dataclass
class Sweep:
    outcomes: list[Outcome] = field(default_factory=list)  # best first
    peers: dict[str, float] = field(default_factory=dict)
    absent_peers: dict[str, str] = field(default_factory=dict)
    record: Record | None = None  # None if no config worked


class Watcher:
    """Hears what a sweep is doing."""

    def planned(self, configs: int) -> None:
        pass

    def running(self, tuning: Any | None) -> None:
        """This config is about to run on the GPU. None: no config is running."""

    def checked(self) -> None:
        pass


@contextlib.contextmanager
def undisturbed(device: int) -> Iterator[None]:
    """Keeps a sweep apart from the caller's autograd, autocast and random numbers."""
    with (
        torch.cuda.device(device),
        torch.no_grad(),
        torch.autocast("cuda" if device >= 0 else "cpu", enabled=False),
        torch.random.fork_rng([device] if device >= 0 else []),
    ):
        yield


def _synchronize(gpu: jit.Target) -> None:
    if not gpu.emulated:
        torch.cuda.synchronize()


@contextlib.contextmanager
def _running(tuning: Any, watcher: Watcher, gpu: jit.Target) -> Iterator[None]:
    """Spans a config's own GPU work and nothing else, or a slow host would look like a hang.

    After an error the config stays the running one, and so takes the blame.
    """
    _synchronize(gpu)
    watcher.running(tuning)
    yield
    _synchronize(gpu)
    watcher.running(None)


def checked_configs(
    trial: Trial, tunings: Sequence[Any], watcher: Watcher
) -> Iterator[tuple[Any, Outcome, jit.Runnable | None]]:
    """Checks each config as it is compiled. Only right ones get a runner."""
    built = trial.kernel.implementation.build_many(trial.call, tunings, trial.gpu)
    with contextlib.closing(built) as runners:
        for tuning, runner in zip(tunings, runners, strict=True):
            fields = space.fields_of(tuning)
            if isinstance(runner, jit.CompileError):
                yield tuning, Outcome(fields, "does not compile", runner.first_error), None
                continue
            try:
                fault = trial.fault(runner, _running(tuning, watcher, trial.gpu))
            except jit.EmulatorError as error:
                yield tuning, Outcome(fields, "faults", str(error)), None
            except jit.LaunchError as error:
                _synchronize(trial.gpu)  # raises if the context itself is lost
                watcher.running(None)
                yield tuning, Outcome(fields, "does not launch", str(error)), None
            else:
                status: Status = "wrong" if fault else "spills" if runner.slowdowns else "ok"
                detail = fault or "; ".join(runner.slowdowns)
                yield tuning, Outcome(fields, status, detail), None if fault else runner


def _run_heats(
    race: Race[Any], outcomes: Mapping[Any, Outcome], peers: list[str], watcher: Watcher
) -> dict[str, float]:
    def before(name: Any) -> None:
        watcher.running(name if name in outcomes else None)

    ranked = list(outcomes)
    for heat, (places, rounds) in enumerate(_HEATS, 1):
        ranked = ranked[:places]
        times = race.run(ranked + (peers if heat == len(_HEATS) else []), rounds, before)
        for tuning in ranked:
            outcomes[tuning].microseconds, outcomes[tuning].heats = times[tuning], heat
        # A spill that costs little on this call may cost much on its neighbours.
        ranked.sort(key=lambda tuning: (outcomes[tuning].status != "ok", times[tuning]))
    watcher.running(None)
    return {name: times[name] for name in peers}


def sweep(
    kernel: Definition,
    inputs: Sequence[Any],
    watcher: Watcher,
    *,
    deadline: float = math.inf,
    known_bad: Sequence[Outcome] = (),
    with_peers: bool = False,
) -> Sweep:
    """Past `deadline`, on time.monotonic's clock, the configs checked so far are raced."""
    trial = Trial(kernel, inputs)
    default = selection.choose(kernel, trial.call, trial.gpu).tuning
    skipped = [outcome.tuning for outcome in known_bad]
    tunings = list(dict.fromkeys([default, *kernel.tunings(trial.call.spec, trial.gpu)]))
    tunings = [tuning for tuning in tunings if space.fields_of(tuning) not in skipped]
    # Neighbours of today's choice come first, so that a short budget is well spent.
    tunings.sort(key=lambda tuning: space.differences(tuning, default))
    watcher.planned(len(tunings))

    result = Sweep(list(known_bad))
    race: Race[Any] = Race()
    entered = {}
    for tuning, outcome, runner in checked_configs(trial, tunings, watcher):
        result.outcomes.append(outcome)
        if runner:
            with _running(tuning, watcher, trial.gpu):
                race.enter(tuning, trial.workload(runner))
            entered[tuning] = outcome
        watcher.checked()
        if time.monotonic() > deadline:
            break
    if not entered:
        return result

    peers = {"reference": kernel.reference} if kernel.peers is None else kernel.peers
    peers = peers if with_peers else {}
    for name, peer in peers.items():
        try:
            race.enter(name, trial.peer_workload(peer))
        except RuntimeError as error:
            result.absent_peers[name] = str(error).partition("\n")[0]
    present = [name for name in peers if name not in result.absent_peers]
    result.peers = _run_heats(race, entered, present, watcher)

    result.outcomes.sort(key=lambda o: (o.status != "ok", -o.heats, o.microseconds))
    result.record = Record(
        kernel=kernel.name,
        revision=kernel.current_revision(),
        gpu=trial.gpu.model,
        arch=trial.gpu.arch,
        spec=space.fields_of(trial.call.spec),
        bucket=trial.call.bucket(),
        tuning=result.outcomes[0].tuning,
        microseconds=round(result.outcomes[0].microseconds, 2),
        complete=len(result.outcomes) == len(tunings) + len(known_bad),
        measured=now(),
    )
    return result
