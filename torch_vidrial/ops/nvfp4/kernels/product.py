"""Activations of 16 bits times the transpose of an NVFP4 weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import kernel
from torch_vidrial.ops.matmul.kernels import narrow_configs, planning
from torch_vidrial.ops.nvfp4 import reference
from torch_vidrial.ops.nvfp4.kernels import cases

_COLS = (8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype
    cols: int  # the rows of `a` in a tile


def _stage_bytes(spec: Spec, tuning: narrow_configs.Tuning) -> int:
    return (
        tuning.rows * (tuning.depth // 2 + max(32, tuning.depth // 16))
        + 2 * spec.cols * tuning.depth
    )


SPACE = narrow_configs.Space(
    _stage_bytes,
    deepest=1024,
    preferred=[(2, 512, 4), (2, 256, 6), (2, 256, 4), (2, 128, 5), (2, 128, 3), (2, 128, 2)],
)


@kernel(
    "nvfp4_matmul",
    "nvfp4/matmul.cuh",
    "nvfp4::Matmul",
    **SPACE.options(),
    reference=reference.matmul,
    scaled_by=("a",),
    example=cases.example,
    cases=cases.CASES,
    peers={},
)
def product(a: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor) -> Call[Tensor]:
    (tokens, depth), lines = a.shape, codes.shape[0]
    out = a.new_empty((tokens, lines))
    if call := planning.without_launch(out, a, 1, lines, tokens, depth):
        return call

    cols = narrow_configs.tile_cols(tokens, _COLS)
    if not narrow_configs.can_number_its_steps(1, lines, -(-tokens // cols), depth):
        return Call(out, unsupported="its tiles have over 2^29 steps")
    arguments = (
        *(codes, scales, a, out.mT[None], global_scale.view(1), 1, lines, tokens, depth),
        *narrow_configs.new_scratch(out, torch.sym_min(tokens, cols)),
    )
    sizes = {"m": tokens, "n": lines, "k": depth}
    return Call(out, Spec(a.dtype, cols), arguments, planning.every_multiprocessor, sizes)
