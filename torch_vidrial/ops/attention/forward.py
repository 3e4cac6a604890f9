"""torch.ops.vidrial.attention: from a call's tensors to the forward kernel's arguments."""

import math
from pathlib import Path

import torch
from torch import Tensor

from torch_vidrial.jit import Target, headers
from torch_vidrial.ops.attention import cases, checks, forward_configs, pytorch, variants
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel


@kernel(
    "vidrial::attention",
    header=headers.own_dir() / "vidrial/attention/forward.cuh",
    struct="vidrial::attention::Forward",
    capabilities=[90],
    tuning=forward_configs.Tuning,
    valid=forward_configs.valid,
    promising=forward_configs.promising,
    heuristic=forward_configs.heuristic,
    revision=forward_configs.REVISION,
    table=Path(__file__).with_name("forward_table.json"),
    table_spec=forward_configs.table_spec,
    reference=pytorch.formula,
    fallback=pytorch.fused,
    scaled_by=("q", "k", "v"),
    checked_results=2,  # how the statistics split a huge log-sum-exp depends on the tiling
    example=cases.example,
    cases=cases.FORWARD_CASES,
    peers={
        "cuDNN": pytorch.on_back_end("CUDNN_ATTENTION"),
        "FlashAttention-2": pytorch.on_back_end("FLASH_ATTENTION"),
    },
)
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    mask: Tensor | None = None,
    left: int | None = None,
    right: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seeds: Tensor | None = None,
    for_backward: bool = False,
) -> Call[list[Tensor]]:
    """The output. `return_lse` adds the log-sum-exp, and `for_backward` that and statistics."""
    batch, heads, rows, keys, head_size, value_size = checks.check_tensors(q, k, v)
    options = Options(causal, top_left, scale, mask, left, right, softcap, sinks, dropout_p, seeds)
    shape = batch, heads, rows, keys
    checks.check_options(options, q, shape)

    out, lse, statistics = variants.new_like(q, heads, value_size), None, None
    result = [out]
    if return_lse or for_backward:
        result.append(lse := q.new_empty((batch, heads, rows), dtype=torch.float32))
    if for_backward:
        result.append(statistics := q.new_empty((batch, heads, 2, rows), dtype=torch.float32))

    problems = batch * heads
    # Sizes are symbolic under torch.compile, where any test of one would specialise the graph.
    if not isinstance(problems + rows + keys + head_size + value_size, int) or problems * rows == 0:
        return Call(result)
    if keys == 0:
        return Call(_with_no_keys(result, sinks))
    if reason := variants.gap(q.dtype, head_size, value_size):
        return Call(result, unsupported=reason)
    if max(rows, keys, problems * (max(rows, keys) // 64 + 1)) > variants.LARGEST_COUNT:
        return Call(result, unsupported="a length, or the number of tiles, is over 2^29")
    if q.is_cpu:  # the reference has no use for the mask's summary
        return Call(result)

    def grid(tuning: forward_configs.Tuning, gpu: Target) -> int:
        query_tiles = -(-rows // (tuning.warpgroups * variants.ROWS_PER_WARPGROUP))
        return min(gpu.multiprocessors, problems * query_tiles)

    sizes, aligned = (head_size, value_size), value_size % 8 == 0
    spec = variants.spec_of(forward_configs.Spec, q, sizes, options, aligned, sinks is not None)
    q, scale = variants.with_positive_scale(q, options.scale_for(head_size))
    sinks = None if sinks is None else sinks.float()
    return Call(
        result,
        spec,
        (q, k, v, out, lse, statistics, sinks, *variants.arguments(options, scale, shape)),
        grid,
        {"queries": rows, "keys": keys, "heads": problems},
    )


def _with_no_keys(result: list[Tensor], sinks: Tensor | None) -> list[Tensor]:
    out, *rest = result
    out.zero_()
    for x in rest:
        x.fill_(-math.inf)
    if rest and sinks is not None:
        rest[0].copy_(sinks[:, None])
    return result
