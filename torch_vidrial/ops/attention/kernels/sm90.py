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
        if spec.fused:  # the variants fit beside its tiles
            sizes = configs.fused_width(spec.head_size), configs.fused_width(spec.value_size)
            if tuning.warpgroups != 2 or tuning.resident_in_registers:
                return False
            needed = sum(sizes) // 2 + tuning.tile
        elif not spec.by_keys:  # its producer gets 8 more, as it does with a mask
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


def fusing_pays(spec: Any, steps: int, rounds: int, gpu: Target) -> bool:
    # These spill in a fused pass, as dropout does with the longer tile.
    if spec.softcap or spec.score_mod:
        return False
    if spec.head_size <= 64:
        return not spec.dropout and steps >= (8 if spec.causal else 4) and rounds >= 3
    # Its lead is small here. Idle SMs in a last round can cost more, and so can the sums' traffic.
    fast_memory = "H200" in gpu.model
    if spec.causal:
        return fast_memory and steps >= 20 and rounds >= (6 if spec.windowed else 3)
    return steps >= (4 if fast_memory else 32) and rounds >= 6


def blocks_per_sm(spec: Any, tuning: Any, gpu: Target) -> int:
    return 1


def preferred(spec: Any, gpu: Target) -> list[Any]:
    if isinstance(spec, configs.ForwardSpec):
        return [
            ForwardTuning(key_tile=n, staged_output=x) for n in configs.TILES for x in (True, False)
        ]
    if spec.fused:
        return [
            BackwardTuning(tile=tile, stages=stages, staged_output=False)
            for tile in (128, 64)
            for stages in (3, 2)
        ]
    usual = BackwardTuning(tile=64, value_stages=2 + spec.of_values)
    first = [replace(usual, resident_in_registers=True)] * (spec.of_queries and spec.head_size > 64)
    if spec.of_queries and not spec.of_bias and (spec.score_mod or spec.mask_mod):
        first = [BackwardTuning(tile=128, stages=2)] * (spec.head_size > 64) + first
    return first + [
        BackwardTuning(warpgroups, tile, *stages, resident_stages, False, staged)
        for warpgroups in (2, 1)
        for tile in (128, 64, 48, 32)
        for stages in [(3, usual.value_stages), (2, 2), *[(2, 1)] * (tile <= 64)]
        for staged in (True, False)
        for resident_stages in (2, 1)
    ]
