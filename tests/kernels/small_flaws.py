"""A cross-entropy's gradient whose flaws all lie in values far smaller than its largest."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_vidrial as tv

NONE, NO_SOFTMAX, DOUBLED, SLIGHTLY_SMALL, TAIL_FLUSHED, NEXT_COLUMN, LIGHT_ROWS_NEGATED = range(7)
FLAWS = range(1, 7)


@dataclass(frozen=True)
class Spec:
    pass


@dataclass(frozen=True)
class Tuning:
    flaw: int = tv.choices(*FLAWS, NONE)


def example(device, rows=8, classes=50_000):
    logits = torch.randn(rows, classes, device=device).bfloat16()
    d_loss = torch.ones(rows, device=device)
    d_loss[1::2] = 0.002
    targets = torch.randint(classes, (rows,), device=device)
    return logits, logits.float().logsumexp(1), targets, d_loss


def formula(logits, lse, targets, d_loss, flaw=NONE):
    weights = ((logits.roll(-1, 1) if flaw == NEXT_COLUMN else logits) - lse[:, None]).exp()
    weights = weights * {NO_SOFTMAX: 0, DOUBLED: 2, SLIGHTLY_SMALL: 0.95}.get(flaw, 1)
    if flaw == TAIL_FLUSHED:
        weights = weights * (weights >= 1e-5)
    if flaw == LIGHT_ROWS_NEGATED:
        d_loss = d_loss.where(d_loss >= 0.01, -d_loss)
    return (d_loss[:, None] * (weights - F.one_hot(targets, logits.shape[1]))).to(logits.dtype)


def define(**options):
    @tv.kernel(
        "tests::cross_entropy_gradient",
        header=Path(__file__).with_suffix(".cuh"),
        struct="CrossEntropyGradient",
        tuning=Tuning,
        reference=formula,
        example=example,
        **options,
    )
    def gradient(logits: Tensor, lse: Tensor, targets: Tensor, d_loss: Tensor) -> tv.Call[Tensor]:
        result = torch.empty_like(logits)
        arguments = logits, lse, targets, d_loss, result
        return tv.Call(result, Spec(), arguments, lambda tuning, gpu: len(logits))

    return gradient
