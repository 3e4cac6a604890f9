"""What the attention benchmark times, and how it checks each contender first."""

from collections.abc import Callable

import torch
from torch import Tensor

from ops.attention.peers import Attention, Problem
from ops.attention.shapes import Shape
from torch_vidrial.ops.attention import reference
from torch_vidrial.ops.attention.kernels import cases
from torch_vidrial.ops.attention.params import Params
from torch_vidrial.tuning.accuracy import Bound, input_scale

_LARGEST_GRADIENT_ERROR = 0.01


class Forward:
    def __init__(self, shape: Shape) -> None:
        p = cases.example("cuda", **shape)
        self.inputs = p.q, p.k, p.v
        self.problem = Problem(p.q, p.k, p.causal, p.mask, shape.get("dropout_p", 0.0))
        self._prepare_judge()

    def _params(self, dtype: torch.dtype) -> Params:
        q, k, v = (x.to(dtype) for x in self.inputs)
        return Params(q, k, v, self.problem.causal, mask=self.problem.mask)

    def _prepare_judge(self) -> None:
        dtypes = torch.float64, self.inputs[0].dtype
        exact, plain = (reference.results(self._params(dtype))[0] for dtype in dtypes)
        self._bound = Bound(exact, plain, plain.dtype, input_scale(self.inputs))

    def run(self, attention: Attention) -> tuple[Tensor, ...]:
        return (attention(*self.inputs),)

    def fault(self, attention: Attention) -> str | None:
        return self._bound.violation(self.run(attention)[0])


class Training(Forward):
    """The forward, and the gradients of q, k and v."""

    def _prepare_judge(self) -> None:
        self._d_out = torch.randn_like(self.inputs[0])
        p, d_out = self._params(torch.float32), self._d_out.float()
        deltas = (reference.results(p)[0] * d_out).sum(-1)
        self._exact = reference.gradients(p, d_out, deltas, p.k.shape[1])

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
