"""The configs of the backward kernel, csrc/vidrial/attention/backward.cuh."""

from dataclasses import dataclass

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention import variants
from torch_vidrial.tuning.space import choices

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

_TILES = (128, 96, 80, 64, 48, 32)
# A consumer thread's registers, less those that addresses and statistics take.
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
    stages: int = choices(3, 2, 4)  # of the streamed keys or queries
    value_stages: int = choices(2, 3, 1)  # of the streamed values or output gradients
    held_stages: int = choices(1, 2)
    held_in_registers: bool = choices(False, True)
    staged_output: bool = choices(True, False)  # through shared memory and TMA
    take_turns: bool = choices(True, False)  # warpgroups use the tensor cores in rotation
    balanced: bool = choices(False, True)  # the schedule pairs long causal rows with short ones
    knob: bool = choices(False, True)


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
    statistics = 0 if spec.of_queries else 3 * 12 * tuning.tile + 1024
    barriers = 3 * 1024  # each ring's are padded to the tiles' alignment
    return 2 * elements + statistics + barriers + spec.bias_bytes(tuning.warpgroups, tuning.tile)


def _tile_registers(spec: Spec, tuning: Tuning) -> int:
    scored, valued = spec.sums_scored, spec.of_values
    floats = scored * spec.head_size + valued * spec.value_size
    floats += tuning.tile * (1 + scored + scored * spec.softcap)
    halves = (not scored) * tuning.tile
    halves += tuning.held_in_registers * (spec.head_size + scored * spec.value_size)
    return floats // 2 + halves // 4 + spec.policy_registers(tuning.tile)


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return (
        (spec.aligned_output or not tuning.staged_output)
        and tuning.stages > spec.sums_scored
        and tuning.value_stages > spec.of_values
        and spec.takes_tile(tuning.tile)
        and shared_bytes_at_most(spec, tuning) <= gpu.shared_bytes
        and _tile_registers(spec, tuning) <= _TILE_REGISTERS.get(tuning.warpgroups, 0)
    )


def promising(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    return True


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    tunings = (
        Tuning(warpgroups, tile, *stages, staged_output=staged, balanced=spec.causal)
        for warpgroups in (2, 1)
        for tile in _TILES
        for stages in ((3, 3 if spec.of_values else 2), (2, 2), (2, 1))
        for staged in (True, False)
    )
    return next(tuning for tuning in tunings if valid(spec, tuning, gpu))


def table_spec(spec: Spec) -> Spec:
    """The Spec in the shipped table whose configs this one borrows."""
    return variants.table_sized(spec)
