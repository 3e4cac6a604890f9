"""A peer: the three kernels of the cross-entropy example in Triton, with a program for each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Config(NamedTuple):
    BLOCK: int
    num_warps: int
    PEEL: bool  # the ends of a row go apart, so that Triton sees that the rest is aligned
    EVICT: str  # the cache policy of what is used for the last time


def configs(classes: int) -> list[Config]:
    shapes = [(2048, 4), (4096, 4), (4096, 8), (8192, 8), (8192, 16), (16384, 16), (16384, 32)]
    return [
        Config(block, warps, peel, evict)
        for block, warps in [*shapes, (32768, 32)]
        for peel in ((False, True) if classes % 16 else (False,))
        for evict in ("", "evict_first")
    ]


@triton.jit
def _add(top: tl.tensor, total: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = x.to(tl.float32)
    new_top = tl.maximum(top, tl.max(x))
    return new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))


@triton.jit
def _gradient(x: tl.tensor, hot: tl.tensor, lse: float, d_loss: float, d_lse: float) -> tl.tensor:
    return tl.exp(x.to(tl.float32) - lse) * (d_loss + d_lse) - tl.where(hot, d_loss, 0)


@triton.jit
def kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    lses: tl.tensor,
    d_losses: tl.tensor,
    d_lses: tl.tensor,
    d_logits: tl.tensor,
    classes: int,
    BLOCK: tl.constexpr,
    PEEL: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    """It finds the results that are not None."""
    row = tl.program_id(0)
    start, target = row.to(tl.int64) * classes, tl.load(targets + row).to(tl.int32)
    body, length = start, classes
    if PEEL:
        body = (start + 7) // 8 * 8
        length = ((start + classes - body) // 8).to(tl.int32) * 8
        lanes = tl.arange(0, 16)
        ends = tl.where(lanes < 8, lanes - 8, length + lanes - 8) + (body - start).to(tl.int32)
        inside = (ends >= 0) & (ends < classes)
        at_ends = tl.load(logits + start + ends, inside, -float("inf"))

    if losses is not None:
        top, total = -3.0e38, 0.0
        for first in range(0, length, BLOCK):
            cols = first + tl.arange(0, BLOCK)
            policy: tl.constexpr = EVICT if d_logits is None else ""
            x = tl.load(logits + body + cols, cols < length, -float("inf"), eviction_policy=policy)
            top, total = _add(top, total, x)
        if PEEL:
            top, total = _add(top, total, at_ends)
        lse = top + tl.log(total)
        picked = tl.load(logits + start + target, target >= 0).to(tl.float32)
        tl.store(losses + row, tl.where(target >= 0, lse - picked, 0))
        if lses is not None:
            tl.store(lses + row, lse)
    else:
        lse = tl.load(lses + row)

    if d_logits is not None:
        d_loss = tl.where(target >= 0, tl.load(d_losses + row), 0)
        d_lse = 0.0 if d_lses is None else tl.load(d_lses + row)
        hot, tiles = target - (body - start).to(tl.int32), tl.cdiv(length, BLOCK)
        for i in range(tiles):  # after the first pass, the last tiles are in the L2 cache
            cols = (i if losses is None else tiles - 1 - i) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(logits + body + cols, cols < length, eviction_policy=EVICT)
            gradient = _gradient(x, cols == hot, lse, d_loss, d_lse)
            tl.store(d_logits + body + cols, gradient, cols < length, eviction_policy=EVICT)
        if PEEL:
            at_ends = _gradient(at_ends, ends == target, lse, d_loss, d_lse)
            tl.store(d_logits + start + ends, at_ends, inside)


def _launch(config: Config, logits: Tensor, *others: Tensor | None) -> None:
    rows, classes = logits.shape
    assert logits.is_contiguous()
    kernel[(rows,)](logits, *others, classes, **config._asdict())


def forward(config: Config, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    loss, lse = (torch.empty_like(targets, dtype=torch.float32) for _ in range(2))
    _launch(config, logits, targets, loss, lse, None, None, None)
    return loss, lse


def backward(config: Config, logits: Tensor, targets: Tensor, *lse_and_grads: Tensor) -> Tensor:
    d_logits = torch.empty_like(logits)
    _launch(config, logits, targets, None, *lse_and_grads, d_logits)
    return d_logits


def with_gradient(
    config: Config, logits: Tensor, targets: Tensor, d_loss: Tensor
) -> tuple[Tensor, Tensor]:
    loss, d_logits = torch.empty_like(d_loss), torch.empty_like(logits)
    _launch(config, logits, targets, loss, None, d_loss, None, d_logits)
    return loss, d_logits
