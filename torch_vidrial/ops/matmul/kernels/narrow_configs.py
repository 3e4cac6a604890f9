"""The configs of the GEMMs with one narrow operand: the skinny product, and that of NVFP4 weights.

The long operand takes the tensor cores' side of 64 rows, and the narrow one their side of `cols`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from torch_vidrial.ops import built_in
from torch_vidrial.ops.matmul.kernels import planning
from torch_vidrial.tuning.space import choices

_MOST_ROWS = 128


@dataclass(frozen=True)
class Tuning:
    warpgroups: int = choices(2, 1)  # each takes 64 lines of the long operand
    depth: int = choices(256, 128, 512, 1024)  # of K, a step
    stages: int = choices(4, 2, 3, 5, 6, 8)

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups


def tile_cols(lines: int, offered: Sequence[int]) -> int:
    return next((cols for cols in offered if cols >= lines), offered[-1])


def can_number_its_steps(count: int, rows: int, col_tiles: int, depth: int) -> bool:
    """The kernel lays the steps of all tiles end to end, in 32 bits."""
    return count * -(-rows // 64) * col_tiles * -(-depth // 128) <= built_in.LARGEST_COUNT


def new_scratch(like: Tensor, live_cols: int) -> tuple[Tensor, Tensor]:
    return planning.new_scratch(like, 2, _MOST_ROWS, live_cols)
