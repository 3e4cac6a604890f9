"""The dual GEMM: activation(a @ b_gate) * (a @ b_up)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.jit.call import Call
from torch_vidrial.jit.program import VOID, CppType
from torch_vidrial.ops.built_in import example_of, kernel
from torch_vidrial.ops.matmul import activations, reference
from torch_vidrial.ops.matmul.kernels import cases, configs, planning
from torch_vidrial.ops.matmul.params import DualParams, FusedDualParams
from torch_vidrial.tracing import printer
from torch_vidrial.tuning.space import unrecorded


@dataclass(frozen=True)
class Spec(configs.Spec):
    activation: int = 0  # for the records: its place among the names, or -1
    keeps_products: bool = False
    function: CppType = unrecorded(VOID)


def _valid(spec: Spec, tuning: configs.Tuning, gpu: Target) -> bool:
    """Each weight has half of `cols`."""
    whole_panels = tuning.depth <= 64 and tuning.cols % 128 == 0
    return (
        whole_panels and 2 * tuning.staged_cols <= tuning.cols and configs.valid(spec, tuning, gpu)
    )


def _promising(spec: Spec, tuning: configs.Tuning, gpu: Target) -> bool:
    if not gpu.generation.has_wgmma:
        return configs.promising(spec, tuning, gpu)
    staged_cols = tuning.cols // 2 * spec.aligned_output
    return tuning.staged_cols == staged_cols and configs.has_most_stages(spec, tuning, gpu)


def _heuristic(spec: Spec, gpu: Target) -> configs.Tuning:
    plain = configs.heuristic(spec, gpu)
    return replace(plain, staged_cols=plain.staged_cols // 2)


def new_results(p: DualParams | FusedDualParams) -> list[Tensor]:
    shape = p.a.shape[0], p.b_gate.shape[1]
    return [p.a.new_empty(shape), *([p.a.new_empty((2, *shape))] if p.for_backward else [])]


@kernel(
    "dual_matmul",
    "matmul/dual.cuh",
    "matmul::Dual",
    listed_as="matmul_dual",
    **configs.OPTIONS | {"valid": _valid, "promising": _promising, "heuristic": _heuristic},
    table_spec=lambda spec: Spec(torch.bfloat16, False, False, True, False),
    reference=reference.dual_matmul,
    example=example_of(cases.dual_example),
    cases=cases.DUAL_CASES,
)
def dual(p: DualParams | FusedDualParams) -> Call[list[Tensor]]:
    a, b_gate, b_up, results = p.a, p.b_gate, p.b_up, new_results(p)
    (rows, depth), cols = a.shape, b_gate.shape[1]
    if call := planning.without_launch(results, a, 1, rows, 2 * cols, depth):
        return call

    orders = planning.is_transposed(a), planning.is_transposed(b_gate.mT)
    place = -1 if p.activation is None else activations.NAMES.index(p.activation)
    function = printer.struct(p.traced)
    spec = Spec(a.dtype, *orders, cols % 8 == 0, False, place, p.for_backward, function)
    arguments = (
        planning.as_stored(a, spec.transposed_a),
        *(planning.as_stored(b.mT, spec.transposed_b) for b in (b_gate, b_up)),
        *(planning.as_stored(x, False) for x in (results[0], results[-1])),
        *printer.arguments(p.traced),
        *(1, rows, cols, depth, *planning.NO_SCRATCH),
    )
    grid = planning.a_block_a_tile(1, rows, 2 * cols)
    return Call(results, spec, arguments, grid, {"m": rows, "n": cols, "k": depth})
