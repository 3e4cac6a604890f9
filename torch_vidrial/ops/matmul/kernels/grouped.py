"""The grouped GEMM: products of groups whose ends lie on the device."""

from dataclasses import dataclass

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
    biased: bool = False
    float_bias: bool = False
    float_output: bool = False  # which is stored from registers, whatever `staged_cols` says


def _table_spec(spec: Spec) -> Spec:
    return Spec(
        torch.bfloat16, spec.along_k, spec.along_k, spec.aligned_output, False, spec.along_k
    )


def new_result(p: GroupedParams, dtype: torch.dtype | None = None) -> Tensor:
    rows, cols, dtype = p.a.shape[-2], p.b.shape[-1], dtype or p.out_dtype
    if p.a.dim() == 3:
        return p.a.new_empty_strided((rows, cols), (1, torch.sym_max(rows, 1)), dtype=dtype)
    shape = (p.offs.shape[0], rows, cols) if p.b.dim() == 2 else (rows, cols)
    return p.a.new_empty(shape, dtype=dtype)


@kernel(
    "grouped_matmul",
    "matmul/matmul.cuh",
    "matmul::Grouped",
    listed_as="matmul_grouped",
    **configs.OPTIONS,
    table_spec=_table_spec,
    reference=reference.grouped_matmul,
    example=example_of(cases.grouped_example),
    cases=cases.GROUPED_CASES,
    peers={
        "F.grouped_mm": lambda p: torch.nn.functional.grouped_mm(
            p.a, p.b, offs=p.offs, bias=p.bias, out_dtype=p.out_dtype
        )
    },
)
def grouped(p: GroupedParams) -> Call[Tensor]:
    (a, b, offs, bias, _), result = p, new_result(p)
    count, along_k, out = offs.shape[0], a.dim() == b.dim(), result
    if a.dim() == 3:  # groups of columns are the transpose of groups of rows
        a, b, out, bias = b.mT, a.mT, result.mT, None if bias is None else bias.mT
    (rows, depth), cols = a.shape, b.shape[-1]
    if call := planning.without_launch(
        result, a, count if along_k else min(count, 1), rows, cols, depth
    ):
        if bias is not None and depth == 0 and not call.unsupported:  # there is only the bias
            result.copy_(reference.grouped_matmul(p))
        return call

    # A load cannot start within 16 bytes, so the groups must not divide a contiguous dimension.
    transposed_b = along_k or planning.is_transposed(b.mT)
    epilogue = bias is not None, bias is not None and bias.dtype != a.dtype, out.dtype != a.dtype
    spec = Spec(a.dtype, along_k, transposed_b, cols % 8 == 0, False, along_k, *epilogue)
    stored = planning.as_stored(a, along_k), planning.as_stored(b.mT, transposed_b)
    # To the kernel they are batches. The launcher would copy a misaligned one for each group.
    tensors = [x.expand(count, -1, -1) for x in (*map(jit.aligned, stored), out)]
    if bias is not None:
        whole_rows = jit.aligned(bias.expand(-1, -1, cols)) if spec.aligned_output else bias
        tensors.append(whole_rows.expand(count, rows, cols))
    arguments = (*tensors, offs, count, rows, cols, depth, *planning.NO_SCRATCH)
    each = -(-(depth if along_k else rows) // count)
    sizes = {"m": rows if along_k else each, "n": cols, "k": each if along_k else depth}
    return Call(result, spec, arguments, configs.resident_blocks, sizes | {"groups": count})
