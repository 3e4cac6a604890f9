"""The derivatives of the attention op: the first on our kernels, and higher ones in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial import jit
from torch_vidrial.ops import derivatives
from torch_vidrial.ops.attention import checks, gradients, pytorch, reference, variants
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.ops.attention.options import Options
from torch_vidrial.tuning import registration, shortcut

_BIAS, _SINKS = (Options._fields.index(name) for name in ("mask", "sinks"))


class Attention(derivatives.Function):
    """Its inputs are q, k, v and the options."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        out, lse, *for_backward = derivatives.below_autograd(
            forward, *inputs[:6], True, *inputs[6:], True
        )
        # A caller may change the log-sum-exp in place, so it is kept only where it is needed.
        kept_lse = None if inputs[3 + _SINKS] is None else lse
        derivatives.save(ctx, (*inputs[:3], out, kept_lse, *for_backward, *inputs[3:]))
        ctx.mark_non_differentiable(*for_backward)
        return out, lse, *for_backward

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> tuple[Any, ...]:
        saved, needed = derivatives.saved(ctx), ctx.needs_input_grad
        names = {0: "q", 1: "k", 2: "v", 3 + _BIAS: "b", 3 + _SINKS: "s"}
        wanted = "".join(name for position, name in names.items() if needed[position])
        d_out = torch.zeros_like(saved[3]) if d_out is None else d_out
        found = iter(_first_derivatives((*saved[:7], d_out, d_lse, wanted, *saved[7:])))
        return tuple(next(found) if need else None for need in needed)


class PagedAttention(derivatives.Function):
    """Its inputs are those of the op. Inference without `no_grad` works; a backward fails."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(derivatives.below_autograd(forward, *inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError("attention with a page_table is forward only")


_BACKWARD_SHORTCUT = shortcut.Shortcut(gradients.op._schema.arguments)


def _first_derivatives(inputs: tuple[Any, ...]) -> list[Tensor]:
    if shortcut.in_forward_mode():
        pytorch.announce(inputs[0], "it has no forward-mode derivative")
        return _gradients_in_pytorch(*inputs)
    plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if plain and _BACKWARD_SHORTCUT.applies(inputs):
        found: list[Tensor] = gradients.run(*inputs)
    else:
        found = gradients.op(*inputs)
    return found


@forward.on_autograd
def _differentiate(*inputs: Any) -> list[Tensor]:
    q, k, v, causal, top_left, scale, return_lse, *rest, for_backward = inputs
    if Options(causal, top_left, scale, *rest).page_table is not None:
        return PagedAttention.call(*inputs)
    *_, head_size, value_size = checks.check_tensors(q, k, v)
    other_gpu = jit.on_gpu(q) and forward.device_gap(q.get_device())
    if other_gpu or variants.gap(q.dtype, head_size, value_size):
        result: list[Tensor] = forward.differentiate_in_pytorch(*inputs)
        return result
    result = Attention.call(q, k, v, causal, top_left, scale, *rest)
    return result if for_backward else result[: 1 + return_lse]


def _gradients_in_pytorch(*inputs: Any) -> list[Tensor]:
    """The backward op as a formula, which depends on the forward's inputs and not its results."""
    (d_out, d_lse, wanted), options = inputs[7:10], Options(*inputs[10:])
    tensors = gradients.differentiable(inputs)

    def attend(*leaves: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, mask, sinks = (tensors | dict(zip(wanted, leaves, strict=True))).values()
        return reference.attention(q, k, v, options._replace(mask=mask, sinks=sinks))

    (_, lse), pull_back = torch.func.vjp(attend, *(tensors[name] for name in wanted))[:2]
    return list(pull_back((d_out, torch.zeros_like(lse) if d_lse is None else d_lse)))


_Gradients = derivatives.second_derivative(gradients.op, _gradients_in_pytorch, pytorch.announce)
registration.route_gradients(gradients.library, gradients.op, gradients.run, _Gradients.call)
