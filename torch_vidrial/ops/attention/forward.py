"""torch.ops.vidrial.attention: from a call's tensors to the forward kernel's arguments."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from torch_vidrial.jit import headers
from torch_vidrial.ops.attention import cases, checks, forward_configs, pytorch, variants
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
    batch, heads, rows, keys, head_size, value_size = sizes = checks.check_tensors(q, k, v)
    options = causal, top_left, scale, mask, left, right, softcap, sinks, dropout_p, seeds
    checks.check_options(options, q, sizes[:4])

    out, lse, statistics = variants.new_like(q, heads, value_size), None, None
    result = [out]
    if return_lse or for_backward:
        result.append(lse := q.new_empty((batch, heads, rows), dtype=torch.float32))
    if for_backward:
        result.append(statistics := q.new_empty((batch, heads, 2, rows), dtype=torch.float32))

    if variants.is_symbolic(sizes, left, right):
        return Call(result, unsupported=variants.gap(q.dtype, head_size, value_size))
    if batch * heads * rows == 0:
        return Call(result)
    if keys == 0:
        return Call(_with_no_keys(result, sinks))
    call = _without_tensors(q.dtype, sizes, variants.traits_of(options), sinks is not None)
    if call.unsupported or q.is_cpu:
        return Call(result, unsupported=call.unsupported)

    q, sinks = variants.with_sign_of(scale, q), None if sinks is None else sinks.float()
    kinds, mask = (None, None) if mask is None else variants.mask_arguments(mask, sizes[:4])
    arguments = q, k, v, out, lse, statistics, sinks, kinds, mask, seeds, *call.arguments
    return Call(result, call.spec, arguments, call.grid, call.sizes)


# A model repeats its calls, and a small one takes less time on the GPU than this on the host.
@functools.lru_cache(maxsize=1024)
def _without_tensors(
    dtype: torch.dtype, dims: tuple[int, ...], traits: variants.Traits, sinks: bool
) -> Call[None]:
    sizes = variants.Sizes(*dims)
    problems, aligned = sizes.batch * sizes.heads, sizes.value_size % 8 == 0
    return Call(
        None,
        variants.spec_of(
            forward_configs.Spec, dtype, sizes, traits, aligned_output=aligned, sinks=sinks
        ),
        variants.number_arguments(sizes, traits),
        variants.persistent_grid(problems, sizes.rows),
        {"queries": sizes.rows, "keys": sizes.keys, "heads": problems},
        variants.gap(dtype, sizes.head_size, sizes.value_size) or variants.length_gap(sizes),
    )


def _with_no_keys(result: list[Tensor], sinks: Tensor | None) -> list[Tensor]:
    out, *rest = result
    out.zero_()
    for x in rest:
        x.fill_(-math.inf)
    if rest and sinks is not None:
        rest[0].copy_(sinks[:, None])
    return result
