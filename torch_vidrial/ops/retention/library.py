"""torch.ops.vidrial.power_retention and its backward: on the kernels, or else in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_vidrial import fallback, jit
from torch_vidrial.ops import derivatives
from torch_vidrial.ops.retention import checks, configs, documents, near, reference, states
from torch_vidrial.ops.retention.passes import Passes
from torch_vidrial.tuning import registration, shortcut

_NAME = "vidrial::power_retention"
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? log_g, Tensor? initial_state, SymInt deg,"
    " SymInt? chunk_size"
)
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_LETTERS = "qkvgs"  # of the inputs that have gradients

_library = torch.library.Library("vidrial", "FRAGMENT")
# The results are the output, the final state or an empty tensor, and two for the backward alone.
_library.define(
    f"power_retention({_INPUTS}, bool return_final_state, bool for_backward=False)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
_library.define(
    f"_power_retention_backward({_INPUTS}, Tensor out, Tensor remainders, Tensor shifts,"
    " Tensor d_out, Tensor? d_final, str wanted) -> Tensor[]",
    tags=_TAGS,
)
op = torch.ops.vidrial.power_retention.default
_backward_op = torch.ops.vidrial._power_retention_backward.default


def _announce(q: Tensor, reason: str) -> None:
    if jit.on_gpu(q):
        fallback.announce(_NAME, reason)


def _on_kernels(q: Tensor, v: Tensor) -> bool:
    if not jit.on_gpu(q) or q.numel() == 0:
        return False
    if reason := configs.gap(q, v) or near.forward.device_gap(q.get_device()):
        _announce(q, reason)
    return not reason


def _for_backward(inputs: tuple[Any, ...]) -> bool:
    return any(inputs[8:])  # the dispatcher drops a last argument that has its default


def _empty_results(*inputs: Any) -> tuple[Tensor, ...]:
    checks.check_call(*inputs[:8])
    (q, k, v), with_final = inputs[:3], inputs[7]
    (batch, length, heads, size), value_size = q.shape, v.shape[3]
    final = states.shape(batch, k.shape[2], size, value_size) if with_final else (0, 0, 0, 0)
    remainders = batch, length if _for_backward(inputs) else 0, heads, value_size
    return (
        q.new_empty((batch, length, heads, value_size)),
        q.new_empty(final, dtype=states.dtype_for(q.dtype)),
        q.new_empty(remainders, dtype=torch.bfloat16),
        q.new_empty((batch, heads, length), dtype=torch.float32),
    )


def _formula(*inputs: Any) -> tuple[Tensor, ...]:
    out, final, *unused = _empty_results(*inputs)
    found, state = reference.retention(*inputs[:6])
    final = final.copy_(state) if state is not None and inputs[7] else final
    return out.copy_(found), final, *(x.zero_() for x in unused)


def _forward(*inputs: Any) -> tuple[Tensor, ...]:
    checks.check_call(*inputs[:8])
    if not _on_kernels(inputs[0], inputs[2]):
        return _formula(*inputs)
    return Passes(*inputs[:7]).forward(inputs[7], _for_backward(inputs))


def _empty_gradients(*inputs: Any) -> list[Tensor]:
    tensors = dict(zip(_LETTERS, inputs, strict=False))
    return [tensors[name].new_empty(tensors[name].shape) for name in inputs[-1]]


def _gradients_in_pytorch(*inputs: Any) -> list[Tensor]:
    """It depends on the forward's inputs and not its results, so it can be differentiated."""
    tensors, (d_out, d_final, wanted) = dict(zip(_LETTERS, inputs, strict=False)), inputs[-3:]
    cotangents = (d_out,) if d_final is None else (d_out, d_final)

    def retain(*leaves: Tensor) -> tuple[Any, ...]:
        q, k, v, log_g, state = (tensors | dict(zip(wanted, leaves, strict=True))).values()
        return reference.retention(q, k, v, log_g, state, inputs[5])[: len(cotangents)]

    # A dispatch mode calls an op with every key above its own turned off, torch.func's among them.
    keys, exclude = torch.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.FuncTorchDynamicLayerFrontMode, False),
        exclude(keys.FuncTorchDynamicLayerBackMode, False),
        exclude(keys.FuncTorchGradWrapper, False),
    ):
        results, pull_back = torch.func.vjp(retain, *(tensors[name] for name in wanted))[:2]
        if (log_g := tensors["g"]) is None or log_g.numel() == 0:
            return list(pull_back(cotangents))
        found = pull_back(tuple(map(documents.zeroed, cotangents)))
        factors = documents.gradient_factors(log_g, inputs[5], results, cotangents)
        by_name = dict(zip(_LETTERS, factors, strict=True))
        return [x * by_name[name].to(x.dtype) for name, x in zip(wanted, found, strict=True)]


def _backward(*inputs: Any) -> list[Tensor]:
    if not _on_kernels(inputs[0], inputs[2]):
        found = zip(_empty_gradients(*inputs), _gradients_in_pytorch(*inputs), strict=True)
        return [planned.copy_(gradient) for planned, gradient in found]
    gradients = Passes(*inputs[:7]).backward(*inputs[7:])
    return [gradients[name] for name in inputs[-1]]


class _Retention(derivatives.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        out, final, *kept = derivatives.below_autograd(op, *inputs, True)
        derivatives.save(ctx, (*inputs, out, *kept))
        ctx.mark_non_differentiable(*kept, *([] if inputs[7] else [final]))
        return out, final, *kept

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *_: None) -> Any:
        saved, needed = derivatives.saved(ctx), ctx.needs_input_grad
        inputs, with_final, results = saved[:7], saved[7], saved[8:]
        wanted = "".join(name for name, need in zip(_LETTERS, needed, strict=False) if need)
        d_out = torch.zeros_like(results[0]) if d_out is None else d_out
        d_final = d_final if with_final else None
        gradients: Callable[..., list[Tensor]] = _backward_op
        if shortcut.in_forward_mode():  # torch.func cannot nest within the dispatcher
            _announce(inputs[0], "it has no forward-mode derivative")
            gradients = _gradients_in_pytorch
        found = iter(gradients(*inputs, *results, d_out, d_final, wanted))
        return tuple(next(found) if need else None for need in needed)


def _differentiate(*inputs: Any) -> tuple[Tensor, ...]:
    if shortcut.in_forward_mode():
        _announce(inputs[0], "it has no forward-mode derivative")
        return _formula(*inputs)
    out, final, remainders, shifts = _Retention.call(*inputs[:8])
    return out, final, remainders if _for_backward(inputs) else remainders[:, :0].clone(), shifts


_Gradients = derivatives.second_derivative(_backward_op, _gradients_in_pytorch, _announce)
for _op, _run, _fake, _autograd in (
    (op, _forward, _empty_results, _differentiate),
    (_backward_op, _backward, _empty_gradients, _Gradients.call),
):
    _library.impl(_op, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_library)
    registration.route_gradients(_library, _op, _run, _autograd)
