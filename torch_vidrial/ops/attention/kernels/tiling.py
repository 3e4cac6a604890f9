"""A rough time for a config at exact sizes, from how well its tiles fill them and the GPU.

The constants are fitted to the shipped configs' times on an H100, at lengths from 100 to 5,000.
"""

import math

import torch

from torch_vidrial.jit import Target
from torch_vidrial.ops.attention.kernels.variants import ROWS_PER_WARPGROUP, Spec

_COLUMN_TIME = {1: 1.5, 2: 2.0, 3: 2.6, 4: 3.6}  # by the number of warpgroups that share it
_COLUMNS_TO_START_A_JOB = 256


def cost(
    spec: Spec, warpgroups: int, tile: int, problems: int, rows: int, columns: int, gpu: Target
) -> float:
    height = warpgroups * ROWS_PER_WARPGROUP
    tiles = -(-rows // height)
    jobs_a_block = problems * tiles / gpu.multiprocessors
    longest = -(-columns // tile) * tile + _COLUMNS_TO_START_A_JOB
    if not spec.causal:
        return _COLUMN_TIME[warpgroups] * longest * math.ceil(jobs_a_block)
    # Jobs of many lengths fill the blocks evenly, and each overshoots the diagonal.
    diagonal = torch.sym_min(rows, columns)
    hidden, overshoot = diagonal * diagonal / (2 * rows), ((tiles + 1) * height - rows) / 2
    mean = columns - hidden + overshoot + _COLUMNS_TO_START_A_JOB
    return _COLUMN_TIME[warpgroups] * torch.sym_max(longest, mean * jobs_a_block)
