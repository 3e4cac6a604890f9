"""One pass of the backward: from a call's tensors to the kernel's arguments."""

import functools
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.jit import headers
from torch_vidrial.ops.attention import (
    backward_configs,
    cases,
    checks,
    deltas,
    reference,
    sequences,
    variants,
)
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.ops.attention.options import Options, scale_for
from torch_vidrial.tuning.call import Call
from torch_vidrial.tuning.kernel import kernel

_SPEC_FIELDS = {"q": "of_queries", "k": "of_keys", "v": "of_values", "b": "of_bias"}


def _pass_formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    statistics: Tensor,
    out: Tensor,
    remainder: Tensor,
    eps: float,
    d_lse: Tensor | None,
    of: str,
    heads: int,
    *options: Any,
) -> list[Tensor]:
    if "q" in of:
        statistics = deltas.formula(out, remainder, eps, d_out, d_lse, statistics)
    delta = statistics[:, :, deltas.DELTAS]
    found = reference.gradients(q, k, v, d_out, delta, Options(*options), heads)
    return [found[name] for name in of] + [statistics] * ("q" in of)


def _example(device: str, of: str = "q", **case: Any) -> tuple[Any, ...]:
    q, k, v, causal, top_left, scale, _, *rest = cases.example(device, **case)
    out, _, saved, remainder = forward(q, k, v, causal, top_left, scale, True, *rest, True)
    d_out, output = torch.randn_like(out), (out, remainder, torch.finfo(out.dtype).eps)
    statistics = saved if "q" in of else deltas.with_deltas(*output, d_out, None, saved)
    heads = (q if "q" in of else k).shape[1]
    return q, k, v, d_out, statistics, *output, None, of, heads, causal, top_left, scale, *rest


# The command line reads the names of a case from this.
_forward_case = inspect.signature(cases.example).parameters.values()
_example.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*_forward_case, inspect.signature(_example).parameters["of"]]
)


@kernel(
    "vidrial::_attention_gradients",
    header=headers.own_dir() / "vidrial/attention/backward.cuh",
    struct="vidrial::attention::Backward",
    tuning=backward_configs.Tuning,
    valid=backward_configs.valid,
    promising=backward_configs.promising,
    heuristic=backward_configs.heuristic,
    revision=backward_configs.REVISION,
    table=Path(__file__).with_name("backward_table.json"),
    table_spec=variants.table_sized,
    cost=backward_configs.cost,
    reference=_pass_formula,
    repeatable=lambda spec: not spec.of_bias,  # whose gradient the plan has to zero
    scaled_by=("q", "k", "v", "d_out"),
    example=_example,
    peers={},  # nothing else computes one pass alone
    cases=cases.BACKWARD_CASES,
)
def gradient_pass(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    statistics: Tensor,
    out: Tensor,
    remainder: Tensor,
    eps: float,
    d_lse: Tensor | None,
    of: str,
    heads: int,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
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
) -> Call[list[Tensor]]:
    """The gradients that `of` names: "q", "qb" (with the bias's), "kv", "k" or "v".

    They have `heads` heads. With more than k has, those of keys and values are partial sums.
    A queries' pass takes the forward's statistics, and also returns those that the others take.
    """
    batch, query_heads, queries, keys, *_ = sizes = checks.check_tensors(q, k, v)
    inputs, by_keys, d_bias = {"q": q, "k": k, "v": v}, "q" not in of, None
    found = {n: variants.new_like(inputs[n], heads, inputs[n].shape[3]) for n in of if n != "b"}
    if mask is not None and "b" in of:
        pairs = statistics.new_zeros((*mask.shape[:3], keys + keys % 2))
        found["b"], d_bias = pairs[..., :keys], pairs.expand(batch, query_heads, queries, -1)
    result = [*found.values(), *([] if by_keys else [deltas.new_statistics(statistics)])]
    options = Options(
        causal, top_left, scale, mask, left, right, softcap, sinks, dropout_p, seeds,
        q_lengths, kv_lengths, page_table, q_offsets, kv_offsets,
    )  # fmt: skip
    if page_table is not None:
        raise ValueError("a paged cache has no backward")
    if jit.on_host(q) or variants.is_symbolic(sizes, options):
        return Call(result)

    call = _without_tensors(q.dtype, sizes, variants.traits_of(options, batch), of, heads)
    q = variants.with_sign_of(scale, q)
    operands = (k, v, q, d_out) if by_keys else (q, d_out, k, v)
    gradients = found.get("k" if by_keys else "q"), found.get("v"), d_bias
    kinds = None
    if mask is not None:
        kinds, mask = variants.mask_arguments(mask, sizes[:4], by_keys)
    gradient_scale, *numbers = call.arguments
    arguments = (
        *operands,
        *((statistics,) if by_keys else (out, remainder, d_lse, statistics, result[-1])),
        *gradients,
        heads,
        gradient_scale,
        kinds,
        mask,
        seeds,
        *numbers,
    )
    if call.spec.ragged:
        arguments += sequences.ragged_arguments(options, q, by_keys)
    else:
        rows = keys if by_keys else queries
        arguments += sequences.dense_arguments(q, call.spec, batch * heads, rows)
    return Call(result, call.spec, arguments, call.grid, call.sizes, call.unsupported)


@functools.lru_cache(maxsize=1024)
def _without_tensors(
    dtype: torch.dtype, dims: tuple[int, ...], traits: variants.Traits, of: str, heads: int
) -> Call[None]:
    sizes, by_keys = variants.Sizes(*dims), "q" not in of
    typical = variants.typical(sizes, traits)
    rows, cols = (typical.keys, typical.rows) if by_keys else (typical.rows, typical.keys)
    widths = {"k": [sizes.head_size], "v": [sizes.value_size]}.get(of, sizes[4:])
    aligned = all(width % 8 == 0 for width in widths)
    fields = {field: letter in of for letter, field in _SPEC_FIELDS.items()}
    spec = variants.spec_of(
        backward_configs.Spec, dtype, sizes, traits, aligned_output=aligned, **fields
    )
    scale = scale_for(traits.scale, sizes.head_size)
    if by_keys:  # their gradient is a sum of queries, which have taken on the scale's sign
        scale = abs(scale)
    return Call(
        None,
        spec,
        (scale, *variants.number_arguments(sizes, traits, by_keys)),
        variants.persistent_grid(
            typical.batch * heads,
            sizes.keys if by_keys else sizes.rows,
            functools.partial(backward_configs.shared_bytes_at_most, spec),
        ),
        {"rows": rows, "columns": cols, "heads": typical.batch * heads},
        variants.length_gap(sizes, traits),
    )
