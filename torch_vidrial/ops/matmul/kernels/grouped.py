"""The grouped GEMM: products of groups whose ends lie on the device."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.matmul import reference
from torch_vidrial.ops.matmul.kernels import cases, configs, planning
from torch_vidrial.ops.matmul.params import GroupedParams


@dataclass(frozen=True)
class Spec(configs.Spec):
    along_k: bool  # whether the groups divide K, and not the rows


def _table_spec(spec: Spec) -> Spec:
    return replace(spec, dtype=torch.bfloat16, transposed_b=spec.along_k)


def new_result(p: GroupedParams) -> Tensor:
    rows, cols = p.a.shape[-2], p.b.shape[-1]
    if p.a.dim() == 3:
        return p.a.new_empty_strided((rows, cols), (1, torch.sym_max(rows, 1)))
    return p.a.new_empty((p.offs.shape[0], rows, cols) if p.b.dim() == 2 else (rows, cols))


@kernel(
    "grouped_matmul",
    "matmul/matmul.cuh",
    "matmul::Grouped",
    listed_as="matmul_grouped",
    **configs.OPTIONS,
    table_spec=_table_spec,
    reference=lambda p: reference.grouped_matmul(*p),
    example=example_of(cases.grouped_example),
    cases=cases.GROUPED_CASES,
    peers={"F.grouped_mm": lambda p: torch.nn.functional.grouped_mm(p.a, p.b, offs=p.offs)},
)
def grouped(p: GroupedParams) -> Call[Tensor]:
    (a, b, offs), result = p, new_result(p)
    count, along_k, out = offs.shape[0], a.dim() == b.dim(), result
    if a.dim() == 3:  # groups of columns are the transpose of groups of rows
        a, b, out = b.mT, a.mT, result.mT
    (rows, depth), cols = a.shape, b.shape[-1]
    if call := planning.without_launch(
        result, a, count if along_k else min(count, 1), rows, cols, depth
    ):
        return call

    # A load cannot start within 16 bytes, so the groups must not divide a contiguous dimension.
    transposed_b = along_k or planning.is_transposed(b.mT)
    spec = Spec(a.dtype, along_k, transposed_b, cols % 8 == 0, False, along_k)
    stored = planning.as_stored(a, along_k), planning.as_stored(b.mT, transposed_b)
    # To the kernel they are batches. The launcher would copy a misaligned one for each group.
    tensors = (x.expand(count, -1, -1) for x in (*map(jit.aligned, stored), out))
    arguments = (*tensors, offs, count, rows, cols, depth, *planning.NO_SCRATCH)
    each = -(-(depth if along_k else rows) // count)
    sizes = {"m": rows if along_k else each, "n": cols, "k": each if along_k else depth}
    return Call(result, spec, arguments, planning.every_multiprocessor, sizes | {"groups": count})
