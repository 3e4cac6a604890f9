"""What the attention benchmark times, and how it checks each contender first."""

from collections.abc import Callable

import torch
from peers import Attention, Problem
from shapes import Shape
from torch import Tensor

from torch_vidrial.ops.attention import cases, reference
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.tuning.accuracy import Bound, input_scale

_LARGEST_GRADIENT_ERROR = 0.01


class Forward:
    def __init__(self, shape: Shape) -> None:
        q, k, v, causal, _, _, _, mask, *_ = cases.example("cuda", **shape)
        self.inputs, self.options = (q, k, v), Options(causal, mask=mask)
        self.problem = Problem(q, k, causal, mask, shape.get("dropout_p", 0.0))
        self._prepare_judge()

    def _prepare_judge(self) -> None:
        q, k, v = self.inputs
        exact = reference.attention(q.double(), k.double(), v.double(), self.options)[0]
        plain = reference.attention(q, k, v, self.options)[0]
        self._bound = Bound(exact, plain, q.dtype, input_scale(self.inputs))

    def run(self, attention: Attention) -> tuple[Tensor, ...]:
        return (attention(*self.inputs),)

    def fault(self, attention: Attention) -> str | None:
        return self._bound.violation(self.run(attention)[0])


class Training(Forward):
    """The forward, and the gradients of q, k and v."""

    def _prepare_judge(self) -> None:
        self._d_out = torch.randn_like(self.inputs[0])
        q, k, v, d_out = (x.float() for x in (*self.inputs, self._d_out))
        deltas = (reference.attention(q, k, v, self.options)[0] * d_out).sum(-1)
        self._exact = reference.gradients(q, k, v, d_out, deltas, self.options, k.shape[1])

    def run(self, attention: Attention) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in self.inputs]
        return torch.autograd.grad(attention(*leaves), leaves, self._d_out)

    def fault(self, attention: Attention) -> str | None:
        for name, found in zip("qkv", self.run(attention), strict=True):
            error = (found - self._exact[name]).norm() / self._exact[name].norm()
            if not error < _LARGEST_GRADIENT_ERROR:
                return f"the gradient of {name} is off by {error:.1%}"
        return None


def peak_bytes(run: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
