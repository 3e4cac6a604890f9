"""One query for each sequence, over a cache whose live lengths are on the device."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from harness.contest import Contest, Judge, Row, Run
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import CONTENDERS, OURS, Problem
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.tuning.accuracy import Bound, input_scale

HEADS, KEY_HEADS, HEAD_SIZE, CAPACITY = 32, 8, 128, 32768
PAGE_SIZES = 16, 256

# The live keys of each sequence.
SHAPES = {
    f"b{batch} live{live}": [live] * batch
    for batch, lives in ((1, (512, 4096, 32768)), (8, (4096, 32768)), (64, (1024, 8192)))
    for live in lives
} | {"b8 ragged": [32768, 300, 9000, 1500, 20000, 700, 4096, 2500]}


class Decode:
    def __init__(self, lengths: Sequence[int]) -> None:
        batch = len(lengths)
        self._q = torch.randn(batch, HEADS, 1, HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
        # Random past the live keys too, so whoever reads too far is wrong.
        self._k = self._q.new_empty(batch, KEY_HEADS, CAPACITY, HEAD_SIZE).normal_()
        self._v = torch.randn_like(self._k)
        self._lengths = self._q.new_empty(batch, dtype=torch.int32)
        self._mask = self._q.new_empty(batch, 1, 1, CAPACITY, dtype=torch.bool)
        self.resize(lengths)

    def resize(self, live: int | Sequence[int]) -> None:
        self._live = [live] * len(self._q) if isinstance(live, int) else live
        self._lengths.copy_(torch.tensor(self._live))
        slots = torch.arange(CAPACITY, device=self._q.device)
        self._mask.copy_(slots < self._lengths.view(-1, 1, 1, 1))

    def for_any_size(self) -> dict[str, Run]:
        return {
            OURS: lambda: tv.attention(self._q, self._k, self._v, kv_lengths=self._lengths),
            f"{OURS} key mask": self._sdpa(OURS, CAPACITY, self._mask),
            "cuDNN masked": self._sdpa("cuDNN", CAPACITY, self._mask),
            "Triton": self._triton,
        }

    def for_this_size(self) -> dict[str, Run]:
        if len(set(self._live)) > 1:
            return {}
        return {"cuDNN exact": self._sdpa("cuDNN", self._live[0], None)}

    def _sdpa(self, contender: str, keys: int, mask: Tensor | None) -> Run:
        q, k, v = self._q, self._k[:, :, :keys], self._v[:, :, :keys]
        attention = CONTENDERS[contender](Problem(q, k, False, mask, 0.0))
        return lambda: attention(q, k, v)

    def _triton(self) -> Tensor:
        from ops.attention import triton_decode  # here, as it needs Triton

        return triton_decode.attention(self._q, self._k, self._v, self._lengths)

    def paged(self, page_size: int) -> Run:
        """The pool holds the live part in shuffled pages. The table has room for the capacity."""
        batch, pages = len(self._q), math.ceil(max(self._live) / page_size)
        order = torch.randperm(batch * pages, device=self._q.device)
        k, v = (
            x.unflatten(2, (-1, page_size))[order // pages, :, order % pages].contiguous()
            for x in (self._k, self._v)
        )
        table = F.pad(order.argsort().view(batch, pages), (0, CAPACITY // page_size - pages)).int()
        return lambda: tv.attention(self._q, k, v, kv_lengths=self._lengths, page_table=table)

    def judge(self) -> Judge:
        """A sequence at a time, and only its live keys: the whole cache is too large to widen."""
        exact, plain = [], []
        for index, live in enumerate(self._live):
            q = self._q[index, None]
            k, v = (x[index, None, :, :live] for x in (self._k, self._v))
            exact.append(reference.results(Params(q.double(), k.double(), v.double()))[0])
            plain.append(reference.results(Params(q, k, v))[0])
        return Bound(torch.cat(exact), torch.cat(plain), q.dtype, input_scale((q, k, v))).violation


def row(lengths: Sequence[int], contest: Contest) -> Row:
    work = Decode(lengths)
    paged = {f"{OURS} pages of {size}": work.paged(size) for size in PAGE_SIZES}
    contest.enter(work.for_any_size() | work.for_this_size() | paged)
    return {
        "lengths": lengths,
        "bytes": sum(lengths) * KEY_HEADS * HEAD_SIZE * 2 * torch.bfloat16.itemsize,
        "in_mean": len(set(lengths)) == 1,  # so that every column's mean is over the same rows
        **contest.run(work.judge()),
    }
