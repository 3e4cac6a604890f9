"""torch.ops.vidrial._attention_backward: the kernels of the backward, as one op."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops.attention import backward_configs, sequences, variants
from torch_vidrial.ops.attention.backward import gradient_pass
from torch_vidrial.ops.attention.deltas import DELTAS, with_deltas
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.tuning.replay import replayed

library = torch.library.Library("vidrial", "FRAGMENT")
# `wanted` names the results, in the order "qkvbs": b is the bias, and s the sinks.
library.define(
    "_attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor? lse, Tensor statistics,"
    " Tensor remainder, Tensor d_out, Tensor? d_lse, str wanted, bool causal, bool top_left,"
    " float? scale, Tensor? mask, SymInt? left, SymInt? right, float? softcap, Tensor? sinks,"
    " float dropout_p, Tensor? seeds, Tensor? q_lengths, Tensor? kv_lengths, Tensor? page_table,"
    " Tensor? q_offsets, Tensor? kv_offsets) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
op = torch.ops.vidrial._attention_backward.default


def differentiable(inputs: tuple[Any, ...]) -> dict[str, Any]:
    """The op's inputs that may have gradients, by their letters."""
    options = Options(*inputs[10:])
    return dict(zip("qkvbs", (*inputs[:3], options.mask, options.sinks), strict=True))


def _empty_gradients(*inputs: Any) -> list[Tensor]:
    wanted = inputs[9]
    return [
        variants.new_like(x, x.shape[1], x.shape[3]) if name in "qkv" else x.new_empty(x.shape)
        for name, x in differentiable(inputs).items()
        if name in wanted
    ]


def _query_pass(
    operands: tuple[Any, ...], wanted: str, options: Options
) -> tuple[dict[str, Tensor], Tensor]:
    """Its gradients, and the statistics."""
    q, k, bias = *operands[:2], options.mask
    if bias is None or "b" not in wanted:
        d_q, statistics = gradient_pass(*operands, "q", q.shape[1], *options)
        return {"q": d_q}, statistics
    # Where the bias is broadcast, blocks add to its gradient in any order.
    leading = q.shape[:3] if torch.are_deterministic_algorithms_enabled() else bias.shape[:3]
    options = options._replace(mask=bias.expand(*leading, k.shape[2]))
    d_q, d_bias, statistics = gradient_pass(*operands, "qb", q.shape[1], *options)
    d_bias = d_bias.sum_to_size(bias.shape)
    return {"q": d_q, "b": bias.new_empty(bias.shape).copy_(d_bias)}, statistics


def _shares(q: Tensor, k: Tensor, options: Options) -> int:
    """Into how many shares each group of heads must go, for its keys to keep the GPU busy."""
    (batch, key_heads, keys, _), group = k.shape, q.shape[1] // k.shape[1]
    if group == 1 or not jit.on_gpu(q):
        return 1
    # Under a causal band, a block needs two tiles to even out their costs.
    enough = jit.target_of(q.get_device()).multiprocessors * (1 if options.reach is None else 2)
    tiles = batch * key_heads * -(-keys // 128)
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= enough), group)


def _key_passes(operands: tuple[Any, ...], wanted: str, options: Options) -> dict[str, Tensor]:
    q, k, v = operands[:3]
    key_heads, shares = k.shape[1], _shares(q, k, options)
    found: dict[str, Tensor] = {}
    for of in backward_configs.key_passes(k.shape[3], v.shape[3]):
        if any(name in wanted for name in of):
            found |= dict(
                zip(of, gradient_pass(*operands, of, key_heads * shares, *options), strict=True)
            )
    if shares > 1:
        for name, parts in found.items():
            total = variants.new_like(k if name == "k" else v, key_heads, parts.shape[3])
            found[name] = torch.sum(parts.unflatten(1, (key_heads, shares)), 2, out=total)
    return found


def sink_gradient(sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)
    return -(weights * deltas.masked_fill(lse == -math.inf, 0)).sum((0, 2)).to(sinks.dtype)


@replayed
def run(*inputs: Any) -> list[Tensor]:
    q, k, v, out, lse, saved, remainder, d_out, d_lse, wanted = inputs[:10]
    options, output = Options(*inputs[10:]), (out, remainder, torch.finfo(out.dtype).eps)
    if out.numel() == 0 or k.shape[2] == 0 or sequences.count(options, 1) == 0:
        zeros = [x.zero_() for x in _empty_gradients(*inputs)]
        if options.sinks is not None and "s" in wanted and d_lse is not None:
            zeros[-1] = sink_gradient(options.sinks, lse, -d_lse)
        return zeros

    d_out = jit.aligned(d_out)  # once, and not by the launcher for each kernel
    if "q" in wanted or "b" in wanted:
        found, statistics = _query_pass((q, k, v, d_out, saved, *output, d_lse), wanted, options)
    else:
        found, statistics = {}, with_deltas(*output, d_out, d_lse, saved)
    found |= _key_passes((q, k, v, d_out, statistics, *output, d_lse), wanted, options)
    if options.sinks is not None and "s" in wanted:
        found["s"] = sink_gradient(options.sinks, lse, statistics[:, :, DELTAS])
    return [found[name] for name in wanted]


library.impl(op, run, "CompositeExplicitAutograd")
torch.library.register_fake(op, _empty_gradients, lib=library)
