"""Ring attention: keys and values go round the ranks, and their blocks merge by log-sum-exp.

The backward sends them round again, so that no rank ever holds the whole sequence.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_vidrial.distributed import blocks
from torch_vidrial.distributed.ranks import Ranks, arrived
from torch_vidrial.ops.attention import dropout, remainders
from torch_vidrial.ops.attention.kernels import passes, variants
from torch_vidrial.ops.attention.kernels.deltas import Output
from torch_vidrial.ops.attention.params import Params


def _unpacked(flat: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return flat[: k.numel()].view(k.shape), flat[k.numel() :].view(v.shape)


def _visits(
    ranks: Ranks, options: Params, q: Tensor, k: Tensor, v: Tensor
) -> Iterator[tuple[Tensor, Tensor, Iterator[blocks.Block]]]:
    """Each rank's keys and values, its own first. The next ones travel while these are used."""
    flat = k.new_empty(k.numel() + v.numel())
    for packed, x in zip(_unpacked(flat, k, v), (k, v), strict=True):
        packed.copy_(x)
    for step in range(ranks.count):
        coming = ranks.pass_on(flat) if step + 1 < ranks.count else None
        owner = (ranks.own - step) % ranks.count
        yield *_unpacked(flat, k, v), blocks.between(ranks, owner, q.shape[2], k.shape[2], options)
        flat = flat if coming is None else arrived(coming)


def _relative(lse: Tensor, top: Tensor) -> Tensor:
    """`exp(lse - top)`, and zero for a row with no key."""
    return (lse - top.masked_fill(top == -math.inf, 0)).exp()


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ranks: Ranks, options: Params, q: Tensor, k: Tensor, v: Tensor,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        wide = torch.promote_types(q.dtype, torch.float32)
        # With a running largest and total, a row's shares add up to one even with huge scores.
        top = q.new_full(q.shape[:3], -math.inf, dtype=wide)
        if sinks is not None:
            top.copy_(sinks[:, None])
        total, sums = _relative(top, top), q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide)
        training = any(ctx.needs_input_grad)
        kept: list[Tensor | None] = []
        for keys, values, visible in _visits(ranks, options, q, k, v):
            for block in visible:
                rows = block.rows
                part, lse, statistics = blocks.attend(block.params(q, keys, values, training))
                higher = torch.maximum(top[:, :, rows], lse)
                old, new = _relative(top[:, :, rows], higher), _relative(lse, higher)
                sums[:, :, rows].mul_(old[..., None]).addcmul_(part, new[..., None])
                total[:, :, rows].mul_(old).add_(new)
                top[:, :, rows] = higher
                kept += lse, statistics
        total.masked_fill_(total == 0, 1)
        out = variants.new_like(q, q.shape[1], v.shape[3]).copy_(sums.div_(total[..., None]))

        remainder = remainders.of(sums, out.dtype) if training else None
        ctx.save_for_backward(q, k, v, sinks, options.mask, out, remainder, top, total, *kept)
        ctx.ranks, ctx.options = ranks, options._replace(mask=None)
        ctx.set_materialize_grads(False)
        return out, (top + total.log()).float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        q, k, v, sinks, mask, out, remainder, top, total, *rest = ctx.saved_tensors
        ranks, options, kept = ctx.ranks, ctx.options._replace(mask=mask), iter(rest)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        needed = dict(zip("qkvs", ctx.needs_input_grad[2:], strict=True))
        wanted = [name for name in "qkv" if needed[name]]
        found, eps = {}, torch.finfo(out.dtype).eps
        if needed["s"]:
            deltas = Output(out, remainder, eps, d_out, d_lse).deltas()
            found["s"] = passes.sink_gradient(sinks, top + total.log(), deltas)
        if not wanted:
            return None, None, None, None, None, found["s"]

        d_q, home, travelling = torch.zeros_like(q, dtype=top.dtype), None, None
        for keys, values, visible in _visits(ranks, options, q, k, v):
            flat = top.new_zeros(k.numel() + v.numel())
            sums = dict(zip("qkv", (d_q, *_unpacked(flat, k, v)), strict=True))
            for block in visible:
                rows, cols, _ = block
                # A block's weights are its own softmax times its share of the row. So its backward
                # is right if it gets the merged output, and that share of the gradients.
                share = _relative(next(kept), top[:, :, rows]) / total[:, :, rows]
                output = Output(
                    out[:, :, rows],
                    remainder[:, :, rows],
                    eps,
                    (d_out[:, :, rows] * share[..., None]).to(q.dtype),
                    None if d_lse is None else d_lse[:, :, rows] * share,
                )
                parts = blocks.differentiate(
                    block.params(q, keys, values, True), output, next(kept), wanted
                )
                for name in wanted:
                    sums[name][:, :, rows if name == "q" else cols].add_(parts[name])
            if home is None:
                home = flat
            elif wanted != ["q"]:  # they follow their keys, and one step more brings them home
                travelling = ranks.pass_on(
                    flat if travelling is None else flat.add_(arrived(travelling))
                )
        assert home is not None
        home = home if travelling is None else home.add_(arrived(travelling))
        sums = dict(zip("qkv", (d_q, *_unpacked(home, k, v)), strict=True))
        found |= {name: sums[name].to(q.dtype) for name in wanted}
        return None, None, *(found.get(name) for name in "qkvs")


def attention(
    ranks: Ranks, options: Params, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> list[Tensor]:
    options = options._replace(seeds=dropout.seeds_for(q, options.dropout_p))
    return list(_Ring.apply(ranks, options, q, k, v, sinks))[: 1 + options.return_lse]
