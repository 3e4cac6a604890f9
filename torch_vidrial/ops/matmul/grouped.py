"""torch.ops.vidrial.grouped_matmul: products of groups whose ends lie on the device."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.matmul import cases, checks, configs, planning, reference
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel


@dataclass(frozen=True)
class Spec(configs.Spec):
    along_k: bool  # whether the groups divide K, and not the rows


def _table_spec(spec: Spec) -> Spec:
    return replace(spec, dtype=torch.bfloat16, transposed_b=spec.along_k)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offs = inputs
    wants_a, wants_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, offs)
    ctx.transposed = [x.dim() == 3 and planning.is_transposed(x) for x in (a, b)]


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offs = ctx.saved_tensors

    def multiply(x: Tensor, y: Tensor) -> Any:
        return grouped(x, y, offs)

    d_a = None if b is None else planning.gradient_like(ctx.transposed[0], multiply, d_out, b.mT)
    d_b = None if a is None else planning.gradient_like(ctx.transposed[1], multiply, a.mT, d_out)
    return d_a, d_b, None


def _pytorch(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return torch.nn.functional.grouped_mm(a, b, offs=offs)


@kernel(
    "vidrial::grouped_matmul",
    header=planning.HEADERS / "matmul.cuh",
    struct="vidrial::matmul::Grouped",
    **configs.OPTIONS,
    table_spec=_table_spec,
    reference=reference.grouped_matmul,
    repeatable=lambda spec: True,
    backward=_gradients,
    setup_context=_keep_inputs,
    example=cases.grouped_example,
    cases=cases.GROUPED_CASES,
    peers={"F.grouped_mm": _pytorch},
)
def grouped(a: Tensor, b: Tensor, offs: Tensor) -> Call[Tensor]:
    """One operand, or each, has two dimensions, of which `offs` divides one."""
    checks.check_groups(a, b, offs)
    count, along_k = offs.shape[0], a.dim() == b.dim()
    rows, depth, cols = *a.shape[-2:], b.shape[-1]
    if a.dim() == 3:  # groups of columns are the transpose of groups of rows
        result = a.new_empty_strided((rows, cols), (1, torch.sym_max(rows, 1)))
        a, b, out, rows, cols = b.mT, a.mT, result.mT, cols, rows
    else:
        result = out = a.new_empty((count, rows, cols) if along_k else (rows, cols))
    outputs = count if along_k else torch.sym_min(count, 1)
    if call := planning.without_launch(result, a, outputs, rows, cols, depth):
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


planning.map_in_a_loop(grouped)
