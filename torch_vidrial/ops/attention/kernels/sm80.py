"""Which configs of the forward and the backward suit GPUs with mma.sync."""

from typing import Any

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers
from torch_vidrial.ops.attention.kernels import configs
from torch_vidrial.ops.attention.kernels.configs import BackwardTuning, ForwardTuning

# The registers that a thread needs for all but its tiles, without and with the work of loading.
_BESIDE_TILES, _BESIDE_TILES_AND_LOADS = 48, 60
_Shape = tuple[int, int, int]  # the warpgroups, mma_m and the tile. The fastest come first.
_WARP_SPECIALISED = [(2, 0, 64), (2, 0, 32), (1, 0, 64), (1, 0, 32), (1, 0, 16)]
_FORWARD = [(2, 2, 64), (4, 2, 64), (2, 2, 48), (2, 1, 64), (2, 2, 32), (2, 1, 32)]
_FORWARD += [(1, 1, 32), (1, 1, 16)]
_BACKWARD = [*((n, 1, tile) for tile in (64, 48, 32) for n in (1, 2)), (1, 1, 16)]
_FUSED = [(2, 1, 128), (2, 1, 64), (1, 1, 64)]


def _own_stages(tuning: Any) -> int:
    return int(tuning.query_stages if isinstance(tuning, ForwardTuning) else tuning.resident_stages)


def valid(spec: Any, tuning: Any, gpu: Target) -> bool:
    forward, needed = isinstance(tuning, ForwardTuning), spec.tile_registers(tuning)
    if tuning.staged_output or (
        tuning.overlap or tuning.ping_pong if forward else tuning.overlap_tiles
    ):
        return False
    if not forward and spec.fused and tuning.mma_m != 1:
        return False
    if not tuning.mma_m:
        return bool(needed + _BESIDE_TILES <= registers.of_consumers(tuning.warpgroups, gpu))
    stages = tuning.stages, 2 if forward else tuning.value_stages, _own_stages(tuning)
    if forward:  # which also runs with one stage, and needs less beside a small tile
        stages = max(tuning.stages, 2), *stages[1:]
        needed -= 16 * (tuning.queries_in_registers and tuning.mma_m == 1 and tuning.tile <= 32)
    if spec.ragged or tuning.warpgroups % tuning.mma_m or stages != (2, 2, 1):
        return False
    available = registers.of_each(tuning.warpgroups // tuning.mma_m)
    return bool(tuning.mma_m * needed + _BESIDE_TILES_AND_LOADS <= available)


def promising(spec: Any, tuning: Any, could: Any, larger_tiles: int) -> bool:
    return _own_stages(tuning) == 1 and (spec.ragged or tuning.mma_m > 0) and larger_tiles <= 1


def fusing_pays(spec: Any, steps: int, rounds: int, gpu: Target) -> bool:
    plain = not (spec.softcap or spec.dropout or spec.score_mod)
    return plain and steps >= (32 if spec.causal else 4) and rounds >= 3


def blocks_per_sm(spec: Any, tuning: Any, gpu: Target) -> int:
    """Two, if one has just four warps. Each takes 1 KB more, and the GPU's limit allows for one."""
    small = tuning.mma_m == tuning.warpgroups
    return 2 if small and 2 * spec.shared_bytes(tuning) + 1024 <= gpu.shared_bytes else 1


def _shapes(spec: Any, multistage: list[_Shape]) -> list[_Shape]:
    return _WARP_SPECIALISED if spec.ragged else [*multistage, (1, 0, 16)]


def _forward_tunings(spec: Any) -> list[Any]:
    def stages(mma_m: int, tile: int) -> tuple[int, ...]:
        """A second one is faster, unless it and the causal scheduler would spill together."""
        if spec.causal and mma_m * (spec.value_size + tile) >= 384:
            return (1,)
        return (2, 1) if mma_m or tile == 16 else (2,)

    tunings = [
        ForwardTuning(groups, tile, count, 1, in_registers, False, False, False, mma_m)
        for groups, mma_m, tile in _shapes(spec, _FORWARD)
        for count in stages(mma_m, tile)
        for in_registers in ((True, False) if (groups, mma_m) == (2, 1) else [spec.head_size <= 64])
    ]
    # Saving loads from shared memory counts for more than a large tile.
    return sorted(tunings, key=lambda t: t.mma_m < 2 and not t.queries_in_registers)


def _backward_tunings(spec: Any) -> list[Any]:
    multistage = _FUSED if spec.fused else [(2, 2, 64)] * spec.of_queries + _BACKWARD
    return [
        BackwardTuning(groups, tile, 2, value_stages, 1, in_registers, False, mma_m)
        for groups, mma_m, tile in _shapes(spec, multistage)
        for value_stages in ((2, 1) if tile == 16 else (2,))
        for in_registers in (True, False)
    ]


def preferred(spec: Any, gpu: Target) -> list[Any]:
    """Those with which eight warps of an SM compute come first."""
    forward = isinstance(spec, configs.ForwardSpec)
    return sorted(
        _forward_tunings(spec) if forward else _backward_tunings(spec),
        key=lambda t: t.warpgroups // max(t.mma_m, 1) * blocks_per_sm(spec, t, gpu) < 2,
    )
