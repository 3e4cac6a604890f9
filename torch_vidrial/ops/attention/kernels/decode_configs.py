"""The configs of the decode kernel, csrc/vidrial/attention/decode/decode.cuh."""

from dataclasses import dataclass

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.kernels.variants import ROWS_PER_WARPGROUP, Spec
from torch_vidrial.tuning.space import choices

# Raise it when a change to the kernel or to Tuning outdates measured records.
REVISION = 1

# With more than this in flight, memory delivers less.
_BEST_BYTES_IN_FLIGHT = 144 << 10
# A thread's registers, less those that addresses and the softmax take.
_TILE_REGISTERS = 184


@dataclass(frozen=True)
class Tuning:
    key_tile: int = choices(64, 128)
    stages: int = choices(4, 2, 3, 6, 1)  # of keys, and of values


def shared_bytes(spec: Spec, tuning: Tuning) -> int:
    """Pruning needs this before there is a binary to ask."""
    head, value = spec.shared_sizes()
    elements = ROWS_PER_WARPGROUP * head + tuning.stages * tuning.key_tile * (head + value)
    alignment = 512 if head % 64 and value % 64 else 1024
    return 2 * elements + 2 * alignment  # each pipeline's barriers are padded to it


def valid(spec: Spec, tuning: Tuning, gpu: Target) -> bool:
    registers = (spec.value_size + tuning.key_tile) // 2 + tuning.key_tile // 4
    fits = shared_bytes(spec, tuning) <= gpu.shared_bytes and (
        tuning.stages > 1 or not gpu.generation.has_tma
    )
    return fits and registers <= _TILE_REGISTERS and (tuning.key_tile == 64 or not spec.mask_mod)


def heuristic(spec: Spec, gpu: Target) -> Tuning:
    key_bytes = 2 * sum(spec.shared_sizes())
    tile = 128 if key_bytes <= 256 and gpu.generation.has_tma and not spec.mask_mod else 64
    most = min(_BEST_BYTES_IN_FLIGHT // (tile * key_bytes), 4)
    tunings = (Tuning(tile, stages) for stages in range(most, 0, -1))
    return next(tuning for tuning in tunings if valid(spec, tuning, gpu))
