"""What the workloads share."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from harness.contest import Judge
from torch import Tensor

from torch_vidrial.tuning.accuracy import Bound


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=scale)


def bytes_of(*tensors: Tensor) -> int:
    return sum(x.numel() * x.element_size() for x in tensors)


def cold(*weights: Tensor) -> Iterator[Sequence[Tensor]]:
    """Copies to use in turn, so that as in a model no call finds its weights in the L2 cache."""
    more = 4 * torch.cuda.get_device_properties(0).L2_cache_size // bytes_of(*weights)
    return itertools.cycle([weights, *([x.clone() for x in weights] for _ in range(more))])


def result(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return function(*inputs)


def weight_gradient(d_out: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Finds every input's gradient, and returns the second's to be judged."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, d_out.to(inputs[0].dtype))[1]


def judge_by(formula: Callable[..., Tensor], *inputs: Tensor, scale: float = 0) -> Judge:
    exact, plain = formula(*(x.double() for x in inputs)), formula(*inputs)
    return Bound(exact, plain, plain.dtype, scale).violation
