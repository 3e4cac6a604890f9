"""Latent decode: all heads attend to one cache of 576 columns, whose first 512 are values."""

from typing import NamedTuple

import torch
from harness.contest import Contest, Row, Run
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import OURS
from torch_vidrial.tuning.accuracy import Bound, input_scale

HEAD_SIZE, VALUE_SIZE, SCALE = 576, 512, 192**-0.5
PAGE_SIZES = 16, 64


class Shape(NamedTuple):
    batch: int
    heads: int
    tokens: int
    keys: int
    ragged: bool = False  # whether the lengths range from an eighth of `keys` to all of them


def _named(*shapes: Shape) -> dict[str, Shape]:
    return {"b{} h{} q{} live{}".format(*x) + " ragged" * x.ragged: x for x in shapes}


def _usual(heads: int) -> list[Shape]:
    sizes = (64, 8192), (8, 4096), (1, 8192)
    return [
        *(Shape(batch, heads, 1, keys) for batch, keys in sizes),
        Shape(64, heads, 1, 8192, True),
    ]


BOUND_BY_MEMORY = _named(*_usual(16), Shape(64, 16, 4, 8192))
BOUND_BY_PRODUCTS = _named(*_usual(128), Shape(64, 128, 2, 8192), Shape(64, 128, 4, 8192))


def _two_products(q: Tensor, cache: Tensor) -> Tensor:
    """Every query sees every key, so that this peer needs no mask."""
    scores = torch.bmm(q.flatten(1, 2) * SCALE, cache[:, 0].mT)
    return torch.bmm(scores.softmax(-1), cache[:, 0, :, :VALUE_SIZE]).unflatten(1, q.shape[1:3])


def _ours(q: Tensor, cache: Tensor, lengths: Tensor, table: Tensor | None = None) -> Run:
    values = cache[..., :VALUE_SIZE]
    return lambda: tv.attention(q, cache, values, scale=SCALE, kv_lengths=lengths, page_table=table)


def _paged(q: Tensor, cache: Tensor, lengths: Tensor, page_size: int) -> Run:
    pages = cache.view(-1, 1, page_size, HEAD_SIZE)
    order = torch.randperm(len(pages), device=cache.device)
    return _ours(q, pages[order], lengths, order.argsort().view(len(q), -1).int())


def _bound(q: Tensor, cache: Tensor, live: list[int]) -> Bound:
    calls = [(q[i, None], cache[i, None, :, :keys]) for i, keys in enumerate(live)]
    exact, plain = (
        torch.cat([_two_products(*(x.to(dtype) for x in call)) for call in calls])
        for dtype in (torch.float64, q.dtype)
    )
    return Bound(exact, plain, q.dtype, input_scale((q, cache)))


def row(shape: Shape, contest: Contest, rate: str) -> Row:
    """`rate` is "bytes" or "flops". The copy moves as many bytes as we read, half each way."""
    batch, heads, tokens, keys, ragged = shape
    q = torch.randn(batch, heads, tokens, HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
    cache = q.new_empty(batch, 1, keys, HEAD_SIZE).normal_()
    lengths = torch.linspace(keys / 8 if ragged else keys, keys, batch, device=q.device).int()
    live = lengths.tolist()
    work = {
        "bytes": sum(live) * HEAD_SIZE * cache.itemsize,
        "flops": 2 * sum(live) * heads * tokens * (HEAD_SIZE + VALUE_SIZE),
    }
    source = cache.flatten()[: sum(live) * HEAD_SIZE // 2]
    copied = torch.empty_like(source)

    contenders = {OURS: _ours(q, cache, lengths)}
    contenders |= {f"{OURS} pages of {n}": _paged(q, cache, lengths, n) for n in PAGE_SIZES}
    if not ragged:
        contenders["bmm exact"] = lambda: _two_products(q, cache)
    if rate == "bytes":
        contenders["copy exact"] = lambda: copied.copy_(source)
    contest.enter(contenders)
    bound = _bound(q, cache, live)
    results = contest.run(lambda result: None if result is copied else bound.violation(result))
    return {rate: work[rate], "in_mean": not ragged, **results}
