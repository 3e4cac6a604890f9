"""The configs of the forward kernel, csrc/vidrial/attention/forward.cuh."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.kernels import mma_sync, tiling, variants
from torch_vidrial.tuning.space import choices

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

_KEY_TILES = (128, 96, 80, 64, 48, 32, 16)
# A consumer thread's registers, less the 32 that addresses and the softmax take.
_TILE_REGISTERS = {1: 223, 2: 208, 3: 128, 4: 80}


@dataclass(frozen=True)
class Spec(variants.Spec):
    sinks: bool = False
    page_rows: int = 0  # a power of two that divides the size of a page, if there are pages


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 3, 4, 1)  # each takes 64 queries
    key_tile: int = choices(*_KEY_TILES)
    stages: int = choices(2, 3, 1)  # of keys, and of values
    query_stages: int = choices(1, 2)
    queries_in_registers: bool = choices(False, True)
    staged_output: bool = choices(True, False)  # through shared memory and TMA
    overlap: bool = choices(True, False)  # a warpgroup starts both its products together
    take_turns: bool = choices(True, False)  # warpgroups use the tensor cores in rotation
    stack: int = choices(0, 1, 2)  # of those groups for each real one; with 0, a warp only loads


def shared_bytes_at_most(spec: Spec, tuning: Tuning) -> int:
    """Pruning needs this before there is a binary to ask."""
    head, value = spec.shared_sizes()
    rows = variants.ROWS_PER_WARPGROUP * tuning.warpgroups
    elements = rows * (tuning.query_stages * head + tuning.staged_output * value)
    elements += tuning.stages * tuning.key_tile * (head + value)
    barriers = 0 if tuning.stack else 3 * 1024  # each ring's are padded to the tiles' alignment
    return 2 * elements + barriers + spec.bias_bytes(tuning, tuning.key_tile)


def _tile_registers(spec: Spec, tuning: Tuning) -> int:
    floats = tuning.key_tile + spec.value_size
    halves = tuning.overlap * tuning.key_tile + tuning.queries_in_registers * spec.head_size
    return floats // 2 + halves // 4 + spec.policy_registers()


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    if shared_bytes_at_most(spec, tuning) > gpu.shared_bytes:
        return False
    registers = _tile_registers(spec, tuning)
    if not gpu.hopper:
        stacks = tuning.stages == 2 and tuning.query_stages == 1
        fits = mma_sync.fits(tuning, registers, spec.ragged, gpu)
        return fits and not (tuning.overlap or tuning.take_turns) and (stacks or not tuning.stack)
    return (
        (spec.aligned_output or not tuning.staged_output)
        and (tuning.stack == 0 and tuning.stages > 1 and tuning.key_tile > 16)
        and registers <= _TILE_REGISTERS.get(tuning.warpgroups, 0)
    )


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    """Each of these choices wins on some shapes, but two together hardly ever do."""
    larger_tiles = sum(
        valid(spec, replace(tuning, key_tile=tile), gpu)
        for tile in _KEY_TILES
        if tile > tuning.key_tile
    )
    if not gpu.hopper:
        usual = tuning.query_stages == 1 and (spec.ragged or tuning.stack > 0)
        return usual and larger_tiles <= 1
    unusual = [
        larger_tiles > 0,
        not tuning.staged_output and valid(spec, replace(tuning, staged_output=True), gpu),
        not tuning.overlap,
        not tuning.take_turns,
        tuning.warpgroups == 1,
    ]
    pointless = [
        tuning.key_tile < 64 and larger_tiles > 0,
        tuning.queries_in_registers and tuning.query_stages > 1,
    ]
    return sum(unusual) <= 1 and not any(pointless)


def _for_mma_sync(spec: Spec) -> list[Tuning]:
    """The fastest first. Each shape is the warpgroups, the stack and the key tile."""
    stacked = [(2, 2, 64), (2, 2, 48), (2, 1, 64), (2, 2, 32), (2, 1, 32), (1, 1, 32), (1, 1, 16)]
    specialised = [(2, 0, 64), (2, 0, 32), (1, 0, 64), (1, 0, 32), (1, 0, 16)]
    held = spec.head_size <= 64
    return [
        Tuning(warpgroups, tile, stages, 1, held, False, False, False, stack)
        for warpgroups, stack, tile in (specialised if spec.ragged else stacked + specialised[-1:])
        for stages in ((2, 1) if tile == 16 else (2,))
    ]


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    if not gpu.hopper:
        fitting = (tuning for tuning in _for_mma_sync(spec) if valid(spec, tuning, gpu))
        return mma_sync.best(fitting, functools.partial(shared_bytes_at_most, spec), gpu)
    tunings = (
        Tuning(key_tile=tile, staged_output=staged)
        for tile in _KEY_TILES
        for staged in (True, False)
    )
    return next(tuning for tuning in tunings if valid(spec, tuning, gpu))


def cost(spec: Spec, tuning: Tuning, sizes: Mapping[str, int], gpu: Target) -> float:
    shape = sizes["heads"], sizes["queries"], sizes["keys"]
    return tiling.cost(spec, tuning.warpgroups, tuning.key_tile, *shape, gpu)


def table_spec(spec: Spec) -> Spec:
    """The Spec in the shipped table whose configs this one borrows: the next larger in size."""
    return replace(variants.table_sized(spec), sinks=False, page_rows=0)
