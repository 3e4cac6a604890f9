"""The forward kernel: from a call's params to its arguments."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from torch_vidrial.jit.call import Call
from torch_vidrial.ops.attention import fallback, positions, reference
from torch_vidrial.ops.attention.kernels import (
    cases,
    configs,
    likely,
    rules,
    sequences,
    split_operand,
    variants,
)
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.ops.built_in import example_of, kernel


def spec_of(p: Params) -> configs.ForwardSpec:
    own = {"sinks": p.sinks is not None, **sequences.source_fields(p)}
    return variants.spec_of(configs.ForwardSpec, p, aligned_output=p.v.shape[3] % 8 == 0, **own)


@kernel(
    "attention",
    "attention/forward.cuh",
    "attention::Forward",
    tuning=configs.ForwardTuning,
    revision=1,  # raise it when a change to the kernel or to its Tuning outdates measured records
    table=Path(__file__).with_name("forward_table.json"),
    **rules.OPTIONS,
    likely_next=likely.after_forward,
    reference=reference.results,
    fallback=fallback.fused,
    scaled_by=("q", "k", "v"),
    checked_results=2,  # how the statistics split a huge log-sum-exp depends on the tiling
    example=example_of(cases.example),
    cases=cases.FORWARD_CASES,
    peers={
        "cuDNN": fallback.on_back_end("CUDNN_ATTENTION"),
        "FlashAttention-2": fallback.on_back_end("FLASH_ATTENTION"),
    },
)
def forward(p: Params) -> Call[list[Tensor]]:
    if reason := variants.unsupported_reason(p):
        return Call(variants.new_results(p), unsupported=reason)
    if 0 in (*p.sizes[:4], p.sequences):
        return Call(_with_no_keys(variants.new_results(p), p))

    spec = spec_of(p)
    if spec.masked or spec.parts > 1:  # or the kernel ahead would compile alone
        forward.start_compiling(spec, p.q.get_device(), p)
    k, v, source = sequences.source_arguments(p)
    return call_of(p, spec, *split_operand.streamed(k, v, spec.parts, p.kv_lengths), source=source)


def call_of(
    p: Params, spec: configs.ForwardSpec, *keys_and_values: Tensor, source: tuple[Any, ...]
) -> Call[list[Tensor]]:
    (batch, heads, rows, *_), results = p.sizes, variants.new_results(p)
    arguments = (
        *(variants.signed_queries(p), *keys_and_values, *(*results, None, None, None)[:4]),
        None if p.sinks is None else p.sinks.float(),
        *variants.arguments(p),
        *sequences.arguments(p, spec, batch * heads, rows),
        *source,
    )
    typical = variants.typical(p)
    sizes = {"queries": typical.rows, "keys": typical.keys, "heads": typical.batch * heads}
    return Call(
        results,
        spec,
        arguments,
        rules.persistent_grid(spec, sizes["heads"], rows),
        sizes,
    )


def _with_no_keys(results: list[Tensor], p: Params) -> list[Tensor]:
    out, *rest = results
    out.zero_()
    for x in rest:
        x.fill_(-math.inf if x.is_floating_point() else 0)
    if rest and p.sinks is not None:
        rest[0].copy_(p.sinks[:, None].where(positions.of_queries(p).live[..., 0], -math.inf))
    return results
