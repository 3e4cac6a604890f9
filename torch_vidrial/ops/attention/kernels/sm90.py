"""Which configs of the forward and the backward suit GPUs with WGMMA and TMA."""

from dataclasses import replace
from typing import Any

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.kernels import configs
from torch_vidrial.ops.attention.kernels.configs import BackwardTuning, ForwardTuning

# A consumer thread's registers, less the 32 that addresses and the softmax take.
_TILE_REGISTERS = {1: 223, 2: 208, 3: 128, 4: 80}


def valid(spec: Any, tuning: Any, gpu: Target) -> bool:
    needed = spec.tile_registers(tuning)
    if isinstance(tuning, BackwardTuning):
        if spec.of_queries:  # its producer gets 8 more, as it does with a mask
            needed += 8 * (tuning.warpgroups == 2 and not spec.masked)
        else:  # the longest tiles bring more statistics than were allowed for
            needed += 8 * (tuning.tile > 96) + 8 * (spec.ragged and not spec.masked)
    return bool(
        (spec.aligned_output or not tuning.staged_output)
        and (tuning.mma_m == 0 and tuning.stages > 1 and tuning.tile > 16)
        and needed <= _TILE_REGISTERS.get(tuning.warpgroups, 0)
    )


def promising(spec: Any, tuning: Any, could: Any, larger_tiles: int) -> bool:
    """Each unusual choice wins on some shapes, but two together hardly ever do."""
    unstaged = not tuning.staged_output and could(staged_output=True)
    unusual = [larger_tiles > 0, unstaged, tuning.warpgroups == 1]
    if isinstance(tuning, ForwardTuning):
        unusual += [not tuning.overlap, not tuning.ping_pong]
        pointless = [
            tuning.key_tile < 64 and larger_tiles > 0,
            tuning.queries_in_registers and tuning.query_stages > 1,
        ]
    else:
        value_stages, in_registers = (
            min(tuning.stages, 2 + spec.of_values),
            tuning.resident_in_registers,
        )
        unusual += [tuning.stages == 2 and could(stages=3)]
        pointless = [
            tuning.tile < 64
            and could(**vars(BackwardTuning(tile=64, stages=2, staged_output=False))),
            in_registers and tuning.resident_stages > 1,
            tuning.tile in (80, 96) and larger_tiles > 0,
            tuning.stages == 3 and tuning.value_stages == 1,
            tuning.value_stages > value_stages,
            tuning.value_stages < value_stages and could(value_stages=tuning.value_stages + 1),
            tuning.warpgroups == 1 and (in_registers or tuning.resident_stages > 1),
            tuning.overlap_tiles and (not spec.of_queries or spec.head_size > 128),
        ]
    return sum(unusual) <= 1 and not any(pointless)


def blocks_per_sm(spec: Any, tuning: Any, gpu: Target) -> int:
    return 1


def preferred(spec: Any, gpu: Target) -> list[Any]:
    if isinstance(spec, configs.ForwardSpec):
        return [
            ForwardTuning(key_tile=n, staged_output=x) for n in configs.TILES for x in (True, False)
        ]
    usual = BackwardTuning(tile=64, value_stages=2 + spec.of_values)
    first = [replace(usual, resident_in_registers=True)] * (spec.of_queries and spec.head_size > 64)
    return first + [
        BackwardTuning(warpgroups, tile, *stages, resident_stages, False, staged)
        for warpgroups in (2, 1)
        for tile in (128, 64, 48, 32)
        for stages in [(3, usual.value_stages), (2, 2), *[(2, 1)] * (tile <= 64)]
        for staged in (True, False)
        for resident_stages in (2, 1)
    ]
