"""One pass of the backward: from a call's params to the kernel's arguments."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.kernels import (
    cases,
    configs,
    deltas,
    fused,
    likely,
    rules,
    sequences,
    split_operand,
    variants,
)
from torch_vidrial.ops.attention.kernels.deltas import Output
from torch_vidrial.ops.attention.kernels.forward import forward
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import kernel


def _by_queries(of: str) -> bool:
    return of in ("q", "qb")


def _formula(p: Params, output: Output, statistics: Tensor, of: str, heads: int) -> list[Tensor]:
    if _by_queries(of):
        statistics = deltas.formula(output, statistics)
    found = reference.gradients(p, output.d_out, statistics[:, :, deltas.DELTAS], heads)
    return [found["mask" if name == "b" else name] for name in of] + [statistics] * _by_queries(of)


def _example(device: str, of: str = "q", **case: Any) -> tuple[Any, ...]:
    p = cases.example(device, **case)._replace(for_backward=True)
    out, _, saved, remainder = variants.new_results(p) if device == "meta" else forward(p)
    output = Output(out, remainder, torch.finfo(out.dtype).eps, torch.randn_like(out), None)
    if _by_queries(of):
        return p, output, saved, of, p.q.shape[1]
    statistics = (
        deltas.new_statistics(saved) if device == "meta" else deltas.with_deltas(output, saved)
    )
    return p, output, statistics, of, p.k.shape[1]


# The command line reads the names of a case from this.
_forward_case = inspect.signature(cases.example).parameters.values()
_example.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*_forward_case, inspect.signature(_example).parameters["of"]]
)


@kernel(
    "_attention_gradients",
    "attention/backward.cuh",
    "attention::Backward",
    listed_as="attention_backward",
    tuning=configs.BackwardTuning,
    revision=2,  # raise it when a change to the kernel or to its Tuning outdates measured records
    table=Path(__file__).with_name("backward_table.json"),
    **rules.OPTIONS,
    likely_next=likely.after_backward,
    reference=_formula,
    scaled_by=("q", "k", "v", "d_out"),
    example=_example,
    peers={},  # nothing else computes one pass alone
    cases=cases.BACKWARD_CASES,
)
def gradient_pass(
    p: Params, output: Output, statistics: Tensor, of: str, heads: int
) -> Call[list[Tensor]]:
    """The gradients that `of` names: "q", "qb" (and a bias's or mod's), "kv", "k", "v" or "qkv".

    Those of keys and values have `heads` heads, and with more than k has they are partial sums.
    A queries' pass takes the forward's statistics, and also returns those that the others take.
    """
    if p.page_table is not None:
        raise ValueError("a paged cache has no backward")
    batch, query_heads, queries, keys, *both_sizes = p.sizes
    by_keys, d_bias = not _by_queries(of), None
    inputs = {name: getattr(p, name) for name in of if name != "b"}
    found = {
        name: variants.new_like(x, query_heads if name == "q" else heads, x.shape[3])
        for name, x in inputs.items()
    }
    if p.mask is not None and "b" in of:
        pairs = statistics.new_zeros((*p.mask.shape[:3], keys + keys % 2))
        found["b"], d_bias = pairs[..., :keys], pairs.expand(batch, query_heads, queries, -1)
    elif p.mods is not None and "b" in of:
        found["b"] = d_bias = p.mods.new_gradients(statistics)
    results = [*found.values(), *([] if by_keys else [deltas.new_statistics(statistics)])]
    if (reason := variants.unsupported_reason(p)) or jit.on_host(p.q):
        return Call(results, unsupported=reason)

    widths = {"k": both_sizes[:1], "v": both_sizes[1:]}.get(of, both_sizes)
    aligned = all(width % 8 == 0 for width in widths)
    spec = variants.spec_of(
        configs.BackwardSpec, p, aligned_output=aligned, **configs.pass_fields(of)
    )
    q, (out, remainder, _, d_out, d_lse), rows = (
        variants.signed_queries(p),
        output,
        keys if by_keys else queries,
    )
    resident, streamed = ((p.k, p.v), (q, d_out)) if by_keys else ((q, d_out), (p.k, p.v))
    arguments = (
        *resident,
        *split_operand.streamed(*streamed, spec.parts, p.q_lengths if by_keys else p.kv_lengths),
        *((statistics,) if by_keys else (out, remainder, d_lse, statistics, results[-1])),
        *(found.get("k" if by_keys else "q"), found.get("v"), d_bias, heads),
        # The keys' gradient is a sum of queries, which have taken on the scale's sign.
        abs(p.softmax_scale) if by_keys else p.softmax_scale,
        *(fused.arguments(p, found["q"], heads) if spec.fused else ()),
        *variants.arguments(p, by_keys),
        *sequences.arguments(p, spec, batch * heads, rows, by_keys),
    )
    typical = variants.typical(p)
    own, other = (typical.keys, typical.rows) if by_keys else (typical.rows, typical.keys)
    sizes = {"rows": own, "columns": other, "heads": typical.batch * heads}
    return Call(
        results,
        spec,
        arguments,
        rules.persistent_grid(spec, sizes["heads"], rows),
        sizes,
    )
