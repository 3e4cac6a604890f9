"""What the retention kernels' configs have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.ops import built_in, registers
from torch_vidrial.ops.retention.kernels.chunks import TILE, Side
from torch_vidrial.runtime.kernel import Kernel

# Raise it when a change to a kernel or to a Tuning outdates measured records.
REVISION = 1
# Fields of Tunings, as older records name them.
RENAMED = {"own_stages": "resident_stages", "take_turns": "ping_pong"}

SIZES = (32, 64, 128)
PAIR_FEATURES = 64
CASES = [{"head_size": size} for size in SIZES]
CASES_OF_BOTH_SIDES = [case | {"keys": keys} for case in CASES for keys in (False, True)]


@dataclass(frozen=True)
class Sizes:
    dtype: torch.dtype
    head_size: int
    value_size: int


@dataclass(frozen=True)
class AnySizes:
    """The Spec of a kernel that serves them all."""


def fits(shared_bytes: int, tile_registers: int, tuning: Any, gpu: Target) -> bool:
    """Pruning needs this before there is a binary to ask. mma.sync takes registers for its b."""
    available = registers.of_consumers(tuning.warpgroups, gpu) - (
        0 if gpu.generation.has_wgmma else 16
    )
    return shared_bytes <= gpu.shared_bytes and tile_registers <= available


def promising(spec: Any, tuning: Any, gpu: Target) -> bool:
    """The smallest configs are for GPUs that have no room for others."""
    return not gpu.generation.has_wgmma or (tuning.warpgroups > 1 and tuning.stages > 2)


def jobs_of(side: Side, heads: int) -> tuple[Callable[[Any, Target], int], dict[str, int]]:
    """The grid and the sizes of a kernel in which each warpgroup keeps a tile of one side."""

    def grid(tuning: Any, gpu: Target) -> int:
        return min(heads * side.pieces(TILE * tuning.warpgroups), gpu.multiprocessors)

    return grid, {"chunks": heads * side.chunks, "tiles": side.size // TILE}


def pairs(head_size: int) -> int:
    return head_size // 8 * (head_size // 8 + 1) // 2


def unsupported_reason(q: Tensor, v: Tensor) -> str | None:
    if reason := built_in.unsupported_dtype(q.dtype):
        return reason
    if q.shape[3] not in SIZES or v.shape[3] not in SIZES:
        return f"its kernels take head and value sizes of {SIZES}, not {q.shape[3], v.shape[3]}"
    if q.shape[1] > built_in.LARGEST_COUNT:
        return "the length is over 2^29"
    return None


def define(
    name: str, header: str, struct: str, **options: Any
) -> Callable[[Callable[..., Call[Any]]], Kernel]:
    usual: dict[str, Any] = {"revision": REVISION, "cases": CASES, "repeatable": False}
    return built_in.kernel(
        name, f"retention/{header}.cuh", f"retention::{struct}", **usual | options
    )
