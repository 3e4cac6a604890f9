"""The cross-entropy of each row of logits, as F.cross_entropy with reduction="none".

A target of -100 is ignored. A kernel cannot raise, so any other that is no class gives NaN.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_vidrial as tv

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Spec:
    dtype: torch.dtype


@dataclass(frozen=True)
class Tuning:
    threads: int = tv.choices(512, 1024, 256, 128)
    loads: int = tv.choices(4, 2)  # of 16 bytes, that a thread has in flight


kernel = functools.partial(tv.kernel, header=Path(__file__).with_suffix(".cuh"), tuning=Tuning)


def plan(result: Any, logits: Tensor, targets: Tensor, *floats: Tensor) -> Any:
    if logits.dim() != 2 or any(x.shape != logits.shape[:1] for x in (targets, *floats)):
        raise ValueError("logits must be a matrix, and the others must have a value for each row")
    if targets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"targets must be int32 or int64, not {targets.dtype}")
    rows, classes = logits.shape
    if classes > 2**30 or logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tv.Call(result, unsupported="it takes up to 2^30 classes of 16- or 32-bit floats")
    results = result if isinstance(result, tuple) else (result,)
    arguments = (logits, targets, *(x.float() for x in floats), *results)
    sizes = {"rows": rows, "classes": classes}
    return tv.Call(result, Spec(logits.dtype), arguments, lambda tuning, gpu: rows, sizes)


def wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def new_per_row(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[:1], dtype=wide(logits))


def example(device: str, rows: int = 8192, classes: int = 50257) -> tuple[Tensor, Tensor]:
    logits = torch.randn(rows, classes, device=device, dtype=torch.bfloat16)
    return logits, torch.randint(classes, (rows,), device=device)


def backward_example(device: str, rows: int = 8192, classes: int = 50257) -> tuple[Tensor, ...]:
    logits, targets = example(device, rows, classes)
    return logits, targets, logits.float().logsumexp(1), *torch.rand(2, rows, device=device)


def fused_example(device: str, rows: int = 8192, classes: int = 50257) -> tuple[Tensor, ...]:
    return *example(device, rows, classes), torch.rand(rows, device=device)


def reference(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.to(wide(logits))
    loss = torch.nn.functional.cross_entropy(logits, targets.long(), reduction="none")
    return loss, logits.logsumexp(1)


def backward_reference(
    logits: Tensor, targets: Tensor, lse: Tensor, d_loss: Tensor, d_lse: Tensor
) -> Tensor:
    d_loss = d_loss.where(targets != IGNORE_INDEX, 0)[:, None]
    one_hot = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return (logits - lse[:, None]).exp() * (d_loss + d_lse[:, None]) - one_hot * d_loss


def fused_reference(logits: Tensor, targets: Tensor, d_loss: Tensor) -> tuple[Tensor, Tensor]:
    loss, lse = reference(logits, targets)
    return loss, backward_reference(logits, targets, lse, d_loss, torch.zeros_like(lse))


@kernel(
    "examples::cross_entropy_backward",
    struct="CrossEntropyBackward",
    reference=backward_reference,
    example=backward_example,
)
def cross_entropy_backward(
    logits: Tensor, targets: Tensor, lse: Tensor, d_loss: Tensor, d_lse: Tensor
) -> tv.Call[Tensor]:
    return plan(logits.new_empty(logits.shape), logits, targets, lse, d_loss, d_lse)


@kernel(
    "examples::cross_entropy",
    struct="CrossEntropy",
    heuristic=lambda spec, gpu: Tuning(threads=128),  # other blocks load while one reduces
    reference=reference,
    example=example,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]),
    backward=lambda ctx, *grads: (cross_entropy_backward(*ctx.saved_tensors, *grads), None),
)
def cross_entropy(logits: Tensor, targets: Tensor) -> tv.Call[tuple[Tensor, Tensor]]:
    """Each row's loss and log-sum-exp. Both are differentiable, the second as for a z-loss."""
    return plan((new_per_row(logits), new_per_row(logits)), logits, targets)


@kernel(
    "examples::cross_entropy_with_gradient",
    struct="CrossEntropyWithGradient",
    reference=fused_reference,
    example=fused_example,
)
def cross_entropy_with_gradient(
    logits: Tensor, targets: Tensor, d_loss: Tensor
) -> tv.Call[tuple[Tensor, Tensor]]:
    """Each row's loss, and the gradient of `logits`, where the loss's own is known ahead."""
    return plan((new_per_row(logits), logits.new_empty(logits.shape)), logits, targets, d_loss)
