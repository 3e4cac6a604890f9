"""The configs of the forward kernel, csrc/vidrial/attention/forward.cuh."""

from dataclasses import dataclass, replace

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention import variants
from torch_vidrial.tuning.space import choices

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

_KEY_TILES = (128, 96, 80, 64, 48, 32)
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
    stages: int = choices(2, 3)  # of keys, and of values
    query_stages: int = choices(1, 2)
    queries_in_registers: bool = choices(False, True)
    staged_output: bool = choices(True, False)  # through shared memory and TMA
    overlap: bool = choices(True, False)  # a warpgroup starts both its products together
    take_turns: bool = choices(True, False)  # warpgroups use the tensor cores in rotation
    balanced: bool = choices(False, True)  # the schedule pairs long rows with short ones


def shared_bytes_at_most(spec: Spec, tuning: Tuning) -> int:
    """Pruning needs this before there is a binary to ask."""
    head, value = spec.shared_sizes()
    rows = variants.ROWS_PER_WARPGROUP * tuning.warpgroups
    elements = rows * (tuning.query_stages * head + tuning.staged_output * value)
    elements += tuning.stages * tuning.key_tile * (head + value)
    barriers = 3 * 1024  # each ring's are padded to the tiles' alignment
    return 2 * elements + barriers + spec.bias_bytes(tuning.warpgroups, tuning.key_tile)


def _tile_registers(spec: Spec, tuning: Tuning) -> int:
    floats = tuning.key_tile + spec.value_size
    halves = tuning.overlap * tuning.key_tile + tuning.queries_in_registers * spec.head_size
    return floats // 2 + halves // 4 + spec.policy_registers()


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return (
        (spec.aligned_output or not tuning.staged_output)
        and shared_bytes_at_most(spec, tuning) <= gpu.shared_bytes
        and _tile_registers(spec, tuning) <= _TILE_REGISTERS.get(tuning.warpgroups, 0)
    )


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    """Each of these choices wins on some shapes, but two together hardly ever do."""
    larger_tiles = sum(
        valid(spec, replace(tuning, key_tile=tile), gpu)
        for tile in _KEY_TILES
        if tile > tuning.key_tile
    )
    unusual = [
        larger_tiles > 0,
        not tuning.staged_output and valid(spec, replace(tuning, staged_output=True), gpu),
        not tuning.overlap,
        not tuning.take_turns,
        tuning.balanced != spec.uneven,
        tuning.warpgroups == 1,
    ]
    pointless = [
        tuning.key_tile < 64 and larger_tiles > 0,
        tuning.queries_in_registers and tuning.query_stages > 1,
        tuning.balanced and not spec.uneven,
    ]
    return sum(unusual) <= 1 and not any(pointless)


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    tunings = (
        Tuning(key_tile=tile, staged_output=staged, balanced=spec.uneven)
        for tile in _KEY_TILES
        for staged in (True, False)
    )
    return next(tuning for tuning in tunings if valid(spec, tuning, gpu))


def table_spec(spec: Spec) -> Spec:
    """The Spec in the shipped table whose configs this one borrows: the next larger in size."""
    return replace(variants.table_sized(spec), sinks=False, page_rows=0)
