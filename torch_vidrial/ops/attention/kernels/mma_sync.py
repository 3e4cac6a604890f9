"""What the forward's and the backward's configs share on GPUs other than Hopper."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers

Tuning = TypeVar("Tuning")

# The registers that a thread needs for all but its tiles, without and with the work of loading.
_BESIDE_TILES, _BESIDE_STACKS = 48, 60


def fits(tuning: Any, tile_registers: int, ragged: bool, gpu: Target) -> bool:
    if tuning.staged_output:
        return False
    if not tuning.stack:
        return tile_registers + _BESIDE_TILES <= registers.of_consumers(tuning.warpgroups, gpu)
    if ragged or tuning.warpgroups % tuning.stack:
        return False
    available = registers.of_each(tuning.warpgroups // tuning.stack)
    return tuning.stack * tile_registers + _BESIDE_STACKS <= available


def blocks_per_sm(tuning: Any, shared_bytes: Callable[[Any], int], gpu: Target) -> int:
    """Two, if one has just four warps. Each takes 1 KB more, and the GPU's limit allows for one."""
    small = tuning.stack == tuning.warpgroups
    return 2 if small and 2 * shared_bytes(tuning) + 1024 <= gpu.shared_bytes else 1


def best(tunings: Iterable[Tuning], shared_bytes: Callable[[Any], int], gpu: Target) -> Tuning:
    """The first with which eight warps of an SM compute, or else the first."""

    def too_few(tuning: Any) -> bool:
        blocks = blocks_per_sm(tuning, shared_bytes, gpu)
        return bool(tuning.warpgroups // max(tuning.stack, 1) * blocks < 2)

    return min(tunings, key=too_few)
