"""torch.ops.vidrial.attention: from a call's tensors to the forward kernel's arguments."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit import headers
from torch_vidrial.ops.attention import (
    cases,
    checks,
    decode,
    forward_configs,
    positions,
    pytorch,
    sequences,
    variants,
)
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel


@kernel(
    "vidrial::attention",
    header=headers.own_dir() / "vidrial/attention/forward.cuh",
    struct="vidrial::attention::Forward",
    tuning=forward_configs.Tuning,
    valid=forward_configs.valid,
    promising=forward_configs.promising,
    heuristic=forward_configs.heuristic,
    revision=forward_configs.REVISION,
    table=Path(__file__).with_name("forward_table.json"),
    table_spec=forward_configs.table_spec,
    cost=forward_configs.cost,
    reference=pytorch.formula,
    fallback=pytorch.fused,
    instead=decode.if_it_serves,
    repeatable=lambda spec: True,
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
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    for_backward: bool = False,
) -> Call[list[Tensor]]:
    """The output. `return_lse` adds the log-sum-exp.

    `for_backward` adds that, the rows' statistics and the output's remainder.
    """
    sizes = checks.check_tensors(q, k, v, page_table)
    batch, heads, rows, keys, head_size, value_size = sizes
    options = Options(
        causal, top_left, scale, mask, left, right, softcap, sinks, dropout_p, seeds,
        q_lengths, kv_lengths, page_table, q_offsets, kv_offsets,
    )  # fmt: skip
    checks.check_options(options, q, sizes[:4])

    result = variants.new_results(q, sizes, return_lse or for_backward)
    if for_backward:
        result.append(q.new_empty((batch, heads, 2, rows), dtype=torch.float32))
        result.append(q.new_empty(result[0].shape, dtype=torch.int8))
    if variants.is_symbolic(sizes, options):
        return Call(result, unsupported=variants.gap(q.dtype, head_size, value_size))
    if batch * heads * rows == 0:
        return Call(result)
    traits = variants.traits_of(options, batch)
    if keys == 0 or traits.ragged_sequences == 0:
        return Call(_with_no_keys(result, options, q))
    page_rows = sequences.page_rows(options, k)
    call = _without_tensors(q.dtype, sizes, traits, sinks is not None, page_rows)
    if call.unsupported or jit.on_host(q):
        return Call(result, unsupported=call.unsupported)

    q, sinks = variants.with_sign_of(scale, q), None if sinks is None else sinks.float()
    kinds, mask = (None, None) if mask is None else variants.mask_arguments(mask, sizes[:4])
    k, v, source = sequences.source_arguments(k, v, page_table)
    results = (*result, None, None, None)[:4]
    arguments = q, k, v, *results, sinks, kinds, mask, seeds, *call.arguments
    if call.spec.ragged:
        arguments += (*sequences.ragged_arguments(options, q), *source)
    else:
        arguments += sequences.dense_arguments(q, call.spec, batch * heads, rows)
    return Call(result, call.spec, arguments, call.grid, call.sizes)


# A model repeats its calls, and a small one takes less time on the GPU than this on the host.
@functools.lru_cache(maxsize=1024)
def _without_tensors(
    dtype: torch.dtype, dims: tuple[int, ...], traits: variants.Traits, sinks: bool, page_rows: int
) -> Call[None]:
    sizes = variants.Sizes(*dims)
    typical = variants.typical(sizes, traits)
    problems = typical.batch * sizes.heads
    own = {"aligned_output": sizes.value_size % 8 == 0, "sinks": sinks, "page_rows": page_rows}
    spec = variants.spec_of(forward_configs.Spec, dtype, sizes, traits, **own)
    shared_bytes = functools.partial(forward_configs.shared_bytes_at_most, spec)
    return Call(
        None,
        spec,
        variants.number_arguments(sizes, traits),
        variants.persistent_grid(problems, sizes.rows, shared_bytes),
        {"queries": typical.rows, "keys": typical.keys, "heads": problems},
        variants.gap(dtype, sizes.head_size, sizes.value_size)
        or variants.length_gap(sizes, traits),
    )


def _with_no_keys(result: list[Tensor], options: Options, q: Tensor) -> list[Tensor]:
    out, *rest = result
    out.zero_()
    for x in rest:
        x.fill_(-math.inf if x.is_floating_point() else 0)
    if rest and options.sinks is not None:
        live = positions.of_queries(options, q).live[..., 0]
        rest[0].copy_(options.sinks[:, None].where(live, -math.inf))
    return result
