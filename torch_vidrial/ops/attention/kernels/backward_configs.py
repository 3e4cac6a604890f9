"""The configs of the backward kernel, csrc/vidrial/attention/backward.cuh."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.kernels import mma_sync, tiling, variants
from torch_vidrial.tuning.space import choices

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 2

_TILES = (128, 96, 80, 64, 48, 32, 16)
# A consumer thread's registers, less the 32 that addresses and statistics take.
_TILE_REGISTERS = {1: 223, 2: 208, 3: 128}


@dataclass(frozen=True)
class Spec(variants.Spec):
    of_queries: bool = False
    of_keys: bool = False
    of_values: bool = False
    of_bias: bool = False

    @property
    def sums_scored(self) -> bool:
        return self.of_queries or self.of_keys


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 3, 1)  # each holds 64 rows
    tile: int = choices(*_TILES)  # columns a step
    stages: int = choices(3, 2)  # of the streamed keys or queries
    value_stages: int = choices(2, 3, 1)  # of the streamed values or output gradients
    held_stages: int = choices(1, 2)
    held_in_registers: bool = choices(False, True)
    staged_output: bool = choices(True, False)  # through shared memory and TMA
    stack: int = choices(0, 1, 2)  # of those groups for each real one; with 0, a warp only loads
    runs_on: bool = choices(False, True)  # a job's first step overlaps the last of the job before


def key_passes(head_size: int, value_size: int) -> tuple[str, ...]:
    """One pass finds both gradients, if they fit a warpgroup's registers together."""
    return ("kv",) if -(-head_size // 16) - (-value_size // 16) <= 16 else ("k", "v")


def shared_bytes_at_most(spec: Spec, tuning: Tuning) -> int:
    """Pruning needs this before there is a binary to ask."""
    head, value = spec.shared_sizes()
    held = tuning.held_stages * (head + spec.sums_scored * value)
    staged = tuning.staged_output * (spec.sums_scored * head + spec.of_values * value)
    elements = variants.ROWS_PER_WARPGROUP * tuning.warpgroups * (held + staged)
    elements += tuning.tile * (tuning.stages * head + tuning.value_stages * value)
    # Three stages of 12 bytes a column, each padded to 128, and their barriers.
    statistics = 0 if spec.of_queries else 1024 * -(-(36 * tuning.tile + 384) // 1024)
    barriers = 0 if tuning.stack else 3 * 1024  # each ring's are padded to the tiles' alignment
    return 2 * elements + statistics + barriers + spec.bias_bytes(tuning, tuning.tile)


def _tile_registers(spec: Spec, tuning: Tuning) -> int:
    scored, valued = spec.sums_scored, spec.of_values
    floats = scored * spec.head_size + valued * spec.value_size
    floats += tuning.tile * (1 + scored + scored * spec.softcap)
    halves = (not scored) * tuning.tile
    halves += tuning.held_in_registers * (spec.head_size + scored * spec.value_size)
    return floats // 2 + halves // 4 + spec.policy_registers()


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if tuning.stages <= spec.sums_scored or tuning.value_stages <= spec.of_values:
        return False
    if shared_bytes_at_most(spec, tuning) > gpu.shared_bytes:
        return False
    if not gpu.hopper:
        stacks = (tuning.stages, tuning.value_stages, tuning.held_stages) == (2, 2, 1)
        fits = mma_sync.fits(tuning, _tile_registers(spec, tuning), spec.ragged, gpu)
        return fits and not tuning.runs_on and (stacks or not tuning.stack)
    if spec.of_queries:  # its producer gets 8 more, as it does with a mask
        extra = 8 * (tuning.warpgroups == 2 and not spec.masked)
    else:  # the longest tiles bring more statistics than were allowed for
        extra = 8 * (tuning.tile > 96) + 8 * (spec.ragged and not spec.masked)
    return (
        (spec.aligned_output or not tuning.staged_output)
        and (tuning.stack == 0 and tuning.tile > 16)
        and _tile_registers(spec, tuning) + extra <= _TILE_REGISTERS.get(tuning.warpgroups, 0)
    )


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    """Each of these choices wins on some shapes, but two together hardly ever do."""

    def could(**change: Any) -> bool:
        return valid(spec, replace(tuning, **change), gpu)

    larger_tiles = sum(could(tile=tile) for tile in _TILES if tile > tuning.tile)
    if not gpu.hopper:
        usual = tuning.held_stages == 1 and (spec.ragged or tuning.stack > 0)
        return usual and larger_tiles <= 1
    value_stages = min(tuning.stages, 2 + spec.of_values)
    unusual = [
        larger_tiles > 0,
        not tuning.staged_output and could(staged_output=True),
        tuning.stages == 2 and could(stages=3),
        tuning.warpgroups == 1,
    ]
    pointless = [
        tuning.tile < 64 and valid(spec, Tuning(tile=64, stages=2, staged_output=False), gpu),
        tuning.held_in_registers and tuning.held_stages > 1,
        tuning.tile in (80, 96) and larger_tiles > 0,
        tuning.stages == 3 and tuning.value_stages == 1,
        tuning.value_stages > value_stages,
        tuning.value_stages < value_stages and could(value_stages=tuning.value_stages + 1),
        tuning.warpgroups == 1 and (tuning.held_in_registers or tuning.held_stages > 1),
        tuning.runs_on and (not spec.of_queries or spec.head_size > 128),
    ]
    return sum(unusual) <= 1 and not any(pointless)


def _for_mma_sync(spec: Spec) -> list[Tuning]:
    """The fastest first. Each shape is the warpgroups, the stack and the tile."""
    stacked = [(2, 2, 64)] * spec.of_queries + [
        (n, 1, tile) for tile in (64, 48, 32) for n in (1, 2)
    ]
    specialised = [(2, 0, 64), (2, 0, 32), (1, 0, 64), (1, 0, 32), (1, 0, 16)]
    return [
        Tuning(warpgroups, tile, 2, stages, 1, held, False, stack)
        for warpgroups, stack, tile in (
            specialised if spec.ragged else [*stacked, (1, 1, 16), (1, 0, 16)]
        )
        for stages in ((2, 1) if tile == 16 else (2,))
        for held in (True, False)
    ]


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    if not gpu.hopper:
        fitting = (tuning for tuning in _for_mma_sync(spec) if valid(spec, tuning, gpu))
        return mma_sync.best(fitting, functools.partial(shared_bytes_at_most, spec), gpu)
    usual = Tuning(tile=64, value_stages=2 + spec.of_values)
    held = [replace(usual, held_in_registers=True)] * (spec.of_queries and spec.head_size > 64)
    others = (
        Tuning(warpgroups, tile, *stages, held_stages, False, staged)
        for warpgroups in (2, 1)
        for tile in (128, 64, 48, 32)
        for stages in [(3, usual.value_stages), (2, 2), *[(2, 1)] * (tile <= 64)]
        for staged in (True, False)
        for held_stages in (2, 1)
    )
    return next(tuning for tuning in itertools.chain(held, others) if valid(spec, tuning, gpu))


def cost(spec: Spec, tuning: Tuning, sizes: Mapping[str, int], gpu: Target) -> float:
    shape = sizes["heads"], sizes["rows"], sizes["columns"]
    return tiling.cost(spec, tuning.warpgroups, tuning.tile, *shape, gpu)
