"""The configs of the GEMMs with one narrow operand: the skinny product, and that of NVFP4 weights.

The long operand takes the tensor cores' side of 64 rows, and the narrow one their side of `cols`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.ops import built_in
from torch_vidrial.ops.matmul.kernels import planning
from torch_vidrial.tuning.space import choices, is_largest

# Raise it when a change to either kernel or to Tuning outdates measured records.
REVISION = 1
_MOST_ROWS = 128


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 1)  # each takes 64 lines of the long operand
    depth: int = choices(256, 128, 512, 1024)  # of K, a step
    stages: int = choices(4, 2, 3, 5, 6, 8)

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups


@dataclass(frozen=True)
class Space:
    stage_bytes: Callable[[Any, Tuning], int]
    deepest: int
    preferred: Sequence[tuple[int, int, int]]  # the fastest first, as measured on cold weights

    def options(self) -> dict[str, Any]:
        """For `tv.kernel`."""
        rules = {"valid": self.valid, "promising": self.promising, "heuristic": self.heuristic}
        return rules | {"tuning": Tuning, "revision": REVISION}

    def shared_bytes(self, spec: Any, tuning: Tuning) -> int:
        return tuning.stages * self.stage_bytes(spec, tuning) + 1024

    def valid(self, spec: Any, tuning: Tuning, gpu: Target) -> bool:
        return tuning.depth <= self.deepest and self.shared_bytes(spec, tuning) <= gpu.shared_bytes

    def promising(self, spec: Any, tuning: Tuning, gpu: Target) -> bool:
        return is_largest(tuning, "stages", lambda other: self.valid(spec, other, gpu))

    def heuristic(self, spec: Any, gpu: Target) -> Tuning:
        tunings = (Tuning(*fields) for fields in self.preferred)
        return next(tuning for tuning in tunings if self.valid(spec, tuning, gpu))


def tile_cols(lines: int, offered: Sequence[int]) -> int:
    return next((cols for cols in offered if cols >= lines), offered[-1])


def can_number_its_steps(count: int, rows: int, col_tiles: int, depth: int) -> bool:
    """The kernel lays the steps of all tiles end to end, in 32 bits."""
    return count * -(-rows // 64) * col_tiles * -(-depth // 128) <= built_in.LARGEST_COUNT


def new_scratch(like: Tensor, live_cols: int) -> tuple[Tensor, Tensor]:
    return planning.new_scratch(like, 2, _MOST_ROWS, live_cols)
