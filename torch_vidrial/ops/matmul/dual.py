"""torch.ops.vidrial.dual_matmul: activation(a @ b_gate) * (a @ b_up), and its gradients."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_vidrial.jit import Target
from torch_vidrial.ops.matmul import cases, checks, configs, planning, reference
from torch_vidrial.ops.matmul.dual_gradients import of_products
from torch_vidrial.ops.matmul.product import product
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel


@dataclass(frozen=True)
class Spec(configs.Spec):
    activation: int = 0
    keeps_products: bool = False


def _valid(spec: Spec, tuning: configs.Tuning, gpu: Target) -> bool:
    """Each weight has half of `cols`."""
    whole_panels = tuning.depth == 64 and tuning.cols % 128 == 0
    return (
        whole_panels and 2 * tuning.staged_cols <= tuning.cols and configs.valid(spec, tuning, gpu)
    )


def _promising(spec: Spec, tuning: configs.Tuning, gpu: Target) -> bool:
    staged_cols = tuning.cols // 2 * (gpu.hopper and spec.aligned_output)
    return tuning.staged_cols == staged_cols and configs.has_most_stages(spec, tuning, gpu)


def _heuristic(spec: Spec, gpu: Target) -> configs.Tuning:
    plain = configs.heuristic(spec, gpu)
    return replace(plain, staged_cols=plain.staged_cols // 2)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, ctx.activation, _ = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_results: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    (a, b_gate, b_up, *kept), wants = ctx.saved_tensors, ctx.needs_input_grad
    d_out, d_products = (*d_results, None)[:2]  # only a second derivative has the latter
    if d_out is not None:
        (products,) = kept or dual(a, b_gate, b_up, ctx.activation, True)[1:]
        through_out = of_products(d_out, products, ctx.activation)
        d_products = through_out if d_products is None else through_out + d_products
    if d_products is None:
        return (None,) * len(wants)

    d_gate, d_up = d_products
    d_a = product(d_gate, b_gate.mT) + product(d_up, b_up.mT) if wants[0] else None
    d_weights = (
        planning.gradient_like(planning.is_transposed(b), product, a.mT, flow) if wanted else None
        for b, flow, wanted in zip((b_gate, b_up), (d_gate, d_up), wants[1:3], strict=True)
    )
    return d_a, *d_weights, *(None for _ in wants[3:])


@kernel(
    "vidrial::dual_matmul",
    header=planning.HEADERS / "dual.cuh",
    struct="vidrial::matmul::Dual",
    **configs.OPTIONS | {"valid": _valid, "promising": _promising, "heuristic": _heuristic},
    table_spec=lambda spec: Spec(torch.bfloat16, False, False, True, False),
    reference=reference.dual_matmul,
    repeatable=lambda spec: True,
    backward=_gradients,
    setup_context=_keep_inputs,
    example=cases.dual_example,
    cases=cases.DUAL_CASES,
)
def dual(
    a: Tensor, b_gate: Tensor, b_up: Tensor, activation: str = "silu", for_backward: bool = False
) -> Call[list[Tensor]]:
    """The output, and `for_backward` the two products, stacked. Else a backward finds them anew."""
    checks.check_dual(a, b_gate, b_up, activation)
    if a.dim() != 2:
        raise ValueError(f"the op takes a matrix as a, not {tuple(a.shape)}")
    (rows, depth), cols = a.shape, b_gate.shape[1]
    results = [a.new_empty((rows, cols))]
    if for_backward:
        results.append(a.new_empty((2, rows, cols)))
    if call := planning.without_launch(results, a, 1, rows, 2 * cols, depth):
        return call

    orders = planning.is_transposed(a), planning.is_transposed(b_gate.mT)
    kind = list(reference.ACTIVATIONS).index(activation)
    spec = Spec(a.dtype, *orders, cols % 8 == 0, False, kind, for_backward)
    arguments = (
        planning.as_stored(a, spec.transposed_a),
        *(planning.as_stored(b.mT, spec.transposed_b) for b in (b_gate, b_up)),
        *(planning.as_stored(x, False) for x in (results[0], results[-1])),
        *(1, rows, cols, depth, *planning.NO_SCRATCH),
    )
    grid = planning.a_block_a_tile(1, rows, 2 * cols)
    return Call(results, spec, arguments, grid, {"m": rows, "n": cols, "k": depth})


planning.map_in_a_loop(dual)
