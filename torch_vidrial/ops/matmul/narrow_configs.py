"""The configs of the GEMMs with one narrow operand: the skinny product, and that of NVFP4 weights.

The long operand takes the tensor cores' side of 64 rows, and the narrow one their side of `cols`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_vidrial.jit import Target
from torch_vidrial.ops import registers
from torch_vidrial.tuning.space import choices, every_tuning

REVISION = 1
_STAGES = (4, 2, 3, 5, 6, 8, 10, 12)


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 1, 3, 4)  # each takes 64 lines of the long operand
    depth: int = choices(128, 64, 256, 512)  # of K, a step
    stages: int = choices(*_STAGES)
    early_steps: int = choices(0, 4, 8)
    once: bool = choices(True, False)
    split: bool = choices(True, False)
    bytes: bool = False
    by_warps: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups


def most_rows(cols: int) -> int:
    """Scratch memory is planned for these."""
    return 256 if cols <= 32 else 128


@dataclass(frozen=True)
class Space:
    stage_bytes: Callable[[Any, Tuning], int]
    depths: tuple[int, ...]

    def shared_bytes(self, spec: Any, tuning: Tuning) -> int:
        return tuning.stages * self.stage_bytes(spec, tuning) + 1024

    def valid(self, spec: Any, tuning: Tuning, gpu: Target) -> bool:
        return (
            tuning.depth in self.depths
            and tuning.rows <= most_rows(spec.cols)
            and spec.cols // 2 + 64 <= registers.of_consumers(tuning.warpgroups, gpu)
            and self.shared_bytes(spec, tuning) <= gpu.shared_bytes
        )

    def promising(self, spec: Any, tuning: Tuning, gpu: Target) -> bool:
        return True

    def heuristic(self, spec: Any, gpu: Target) -> Tuning:
        return next(t for t in every_tuning(Tuning) if self.valid(spec, t, gpu))
