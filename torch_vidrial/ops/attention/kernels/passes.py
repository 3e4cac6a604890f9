"""The backward, as a chain of kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.attention.kernels import configs, fused, variants
from torch_vidrial.ops.attention.kernels.backward import gradient_pass
from torch_vidrial.ops.attention.kernels.deltas import DELTAS, Output, with_deltas
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.runtime.gradient import tensor_named

OPERANDS = "q", "k", "v"


def new_gradient(p: Any, name: str) -> Tensor:
    x = tensor_named(p, name)
    if name in OPERANDS:
        return variants.new_like(x, x.shape[1], x.shape[3])
    return x.new_empty(x.shape)


def backward(
    p: Params, results: Sequence[Any], d_results: Sequence[Any], wanted: Sequence[str]
) -> dict[str, Tensor]:
    (out, lse, saved, remainder), (d_out, d_lse) = results, d_results
    if 0 in (*out.shape, p.k.shape[2], p.sequences):
        found = {name: new_gradient(p, name).zero_() for name in wanted}
        if p.sinks is not None and "sinks" in wanted and d_lse is not None:
            found["sinks"] = sink_gradient(p.sinks, lse, -d_lse)
        return found

    # Aligned once, and not by the launcher for each kernel.
    d_out = torch.zeros_like(out) if d_out is None else jit.aligned(d_out)
    output = Output(out, remainder, torch.finfo(out.dtype).eps, d_out, d_lse)
    passes = [
        of for of in configs.key_passes(*p.sizes[4:], p.q.dtype) if any(x in wanted for x in of)
    ]
    may_fuse = passes and "q" in wanted and "mask" not in wanted and jit.on_gpu(p.q)
    if may_fuse and fused.is_preferred(
        p, p.k.shape[1] * _splits(p), jit.target_of(p.q.get_device())
    ):
        found, statistics, passes = {}, with_deltas(output, saved), ["qkv"]
    elif "q" in wanted or "mask" in wanted:
        found, statistics = _query_pass(p, output, saved, "mask" in wanted)
    else:
        found, statistics = {}, with_deltas(output, saved)
    for of in passes:
        found |= _key_pass(p, output, statistics, of)
    if p.sinks is not None and "sinks" in wanted:
        found["sinks"] = sink_gradient(p.sinks, lse, statistics[:, :, DELTAS])
    return found


def _query_pass(
    p: Params, output: Output, saved: Tensor, with_bias: bool
) -> tuple[dict[str, Tensor], Tensor]:
    """Its gradients, and the statistics."""
    q, bias = p.q, p.mask
    if bias is None or not with_bias:
        *found, statistics = gradient_pass(p, output, saved, "qb" if with_bias else "q", q.shape[1])
        return dict(zip(("q", "mask"), found, strict=False)), statistics
    # Where the bias is broadcast, blocks add to its gradient in any order.
    leading = q.shape[:3] if torch.are_deterministic_algorithms_enabled() else bias.shape[:3]
    p = p._replace(mask=bias.expand(*leading, p.k.shape[2]))
    d_q, d_bias, statistics = gradient_pass(p, output, saved, "qb", q.shape[1])
    d_bias = d_bias.sum_to_size(bias.shape)
    return {"q": d_q, "mask": bias.new_empty(bias.shape).copy_(d_bias)}, statistics


def _splits(p: Params) -> int:
    """Into how many parts each group of heads must go, for its keys to keep the GPU busy."""
    (batch, key_heads, keys, _), group = p.k.shape, p.q.shape[1] // p.k.shape[1]
    if group == 1 or not jit.on_gpu(p.q):
        return 1
    # Under a causal band, a block needs two tiles to even out their costs.
    enough = jit.target_of(p.q.get_device()).multiprocessors * (1 if p.reach is None else 2)
    tiles = batch * key_heads * -(-keys // 128)
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= enough), group)


def _key_pass(p: Params, output: Output, statistics: Tensor, of: str) -> dict[str, Tensor]:
    key_heads, splits = p.k.shape[1], _splits(p)
    found = dict(zip(of, gradient_pass(p, output, statistics, of, key_heads * splits), strict=True))
    for name in of.strip("q") if splits > 1 else ():
        parts = found[name].unflatten(1, (key_heads, splits))
        found[name] = torch.sum(parts, 2, out=new_gradient(p, name))
    return found


def sink_gradient(sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)
    return -(weights * deltas.masked_fill(lse == -math.inf, 0)).sum((0, 2)).to(sinks.dtype)
