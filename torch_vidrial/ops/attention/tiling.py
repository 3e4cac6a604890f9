"""A rough time for a config at exact sizes, from how well its tiles fill them and the GPU."""

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.variants import ROWS_PER_WARPGROUP, Spec

# The time of a column, by the number of warpgroups that share it.
_COLUMN_TIME = {1: 1.4, 2: 2.0, 3: 2.8, 4: 3.7}
_COLUMNS_A_JOB = 64  # what starting and finishing a job take


def cost(
    spec: Spec, warpgroups: int, tile: int, problems: int, rows: int, columns: int, gpu: Target
) -> float:
    def job(seen: float) -> float:
        return _COLUMN_TIME[warpgroups] * (-(-seen // tile) * tile + _COLUMNS_A_JOB)

    height = warpgroups * ROWS_PER_WARPGROUP
    jobs = problems * -(-rows // height)
    if not spec.causal:
        return -(-jobs // gpu.multiprocessors) * job(columns)
    return max(job(columns), jobs / gpu.multiprocessors * job((columns + height) / 2))
