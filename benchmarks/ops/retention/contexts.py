"""Ours against its peers, with the same number of tokens cut into longer and longer contexts."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator

from harness.contest import Contest, Row
from torch import Tensor

import torch_vidrial as tv
from ops.attention.peers import CONTENDERS, OURS, Problem
from ops.retention import triton_peer
from ops.retention.work import PASSES, TOKENS, Mixer, Work, not_finite

CONTEXTS = 1024, 4096, 16384, 65536
SOFTMAX = "cuDNN"
PEERS = SOFTMAX, triton_peer.NAME


def _softmax(q: Tensor, k: Tensor, v: Tensor, log_g: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attention = CONTENDERS[SOFTMAX](Problem(q, k, causal=True, mask=None, dropout_p=0.0))
    return attention(q, k, v).transpose(1, 2)


def rows(contexts: Iterable[int], new_contest: Callable[[], Contest]) -> Iterator[Row]:
    mixers: dict[str, Mixer] = {
        OURS: tv.power_retention,
        SOFTMAX: _softmax,
        triton_peer.NAME: triton_peer.power_retention,
    }
    for context in contexts:
        work = Work(TOKENS // context, context)
        for name in PASSES:
            run, contest = getattr(work, name), new_contest()
            contest.enter({who: functools.partial(run, mixer) for who, mixer in mixers.items()})
            row = {"name": f"{name}, context {context:,}", "pass": name, "context": context}
            row |= {"tokens": TOKENS, **contest.run(not_finite)}
            del contest  # its memory is the next one's
            yield row


def differences_from_triton(contexts: Collection[int]) -> dict[str, float]:
    """Relative, in the L2 norm, at the longest context."""
    work = Work(TOKENS // max(contexts), max(contexts))
    ours, theirs = work.training(tv.power_retention), work.training(triton_peer.power_retention)
    names = "the output", *(f"the gradient of {name}" for name in ("q", "k", "v", "log_g"))
    return {
        name: ((a.float() - b.float()).norm() / b.float().norm()).item()
        for name, a, b in zip(names, ours, theirs, strict=True)
    }
