"""The decode step, which reads and writes its whole state, beside a device copy of that state."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from harness.contest import Contest, Row

import torch_vidrial as tv
from ops.attention.peers import OURS
from ops.retention.work import HEAD_SIZE, HEADS, inputs, not_finite

COPY = "copy"


class Shape(NamedTuple):
    batch: int
    key_heads: int = HEADS
    head_size: int = HEAD_SIZE


SHAPES = (
    *map(Shape, (1, 8, 64, 256)),
    Shape(256, key_heads=4),
    Shape(256, head_size=32),
    Shape(64, head_size=128),
)


def nominal_bytes_per_second() -> float:
    card = torch.cuda.get_device_properties()
    transfers = 2 * 1e3 * card.memory_clock_rate  # two a cycle, and the rate is in kHz
    return transfers * card.memory_bus_width / 8


def _row(shape: Shape, contest: Contest) -> Row:
    token = inputs(shape.batch, 1, shape.key_heads, shape.head_size)
    first = tv.power_retention_state(*shape, device="cuda")
    # Small states take turns, as those of a model's layers do, or they would stay in the L2 cache.
    layers = math.ceil(4 * torch.cuda.get_device_properties().L2_cache_size / first.nbytes)
    states = [first, *(torch.zeros_like(first) for _ in range(layers - 1))]
    copies = [torch.empty_like(state) for state in states]
    contest.enter(
        {
            OURS: lambda: [tv.power_retention_step(*token, state=state) for state in states],
            COPY: lambda: [copy.copy_(state) for copy, state in zip(copies, states, strict=True)],
        }
    )
    row = contest.run(not_finite)
    times = {name: time / layers for name, time in row["microseconds"].items()}
    return row | {"microseconds": times, "bytes": 2 * first.nbytes}


def rows(new_contest: Callable[[], Contest]) -> Iterator[Row]:
    for shape in SHAPES:
        grouping = f" over {shape.key_heads}" * (shape.key_heads != HEADS)
        name = f"batch {shape.batch}, {HEADS} heads{grouping} of {shape.head_size}"
        yield {"name": name, **shape._asdict(), **_row(shape, new_contest())}
