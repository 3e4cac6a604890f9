"""`experts_implementation="vidrial"`: a mixture of experts as two grouped products."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.matmul.api import grouped_matmul


class _Gather(torch.autograd.Function):
    """`x[index]`, where row i of x goes to the rows `places[i]`.

    The backward is then a gather too. PyTorch's own would sort the indices, or add atomically.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, index: Tensor, places: Tensor) -> Tensor:
        return x.index_select(0, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        d_x = d_out.index_select(0, places.flatten())
        return d_x if places.dim() == 1 else d_x.unflatten(0, places.shape).sum(1), None, None


def _gather(x: Tensor, index: Tensor, places: Tensor) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x.index_select(0, index)
    out: Tensor = _Gather.apply(x, index, places)
    return out


def _linear(experts: Any, name: str, x: Tensor, offs: Tensor) -> Tensor:
    weight = getattr(experts, name)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)
    return grouped_matmul(x, weight if experts.is_transposed else weight.mT, offs=offs, bias=bias)


def experts_function(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes (T, H) states, and each token's experts and their weights, which are (T, k).

    Expert parallelism numbers the experts of other ranks past our last. Their rows sort after the
    last offset, where the products and their gradients are zero.
    """
    count, device, shape = experts.down_proj.shape[0], top_k_index.device, top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(count, device=device, dtype=chosen.dtype)
    offs = torch.searchsorted(chosen, numbers, right=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=device))

    x = _gather(hidden_states, order // shape[1], places.view(shape))
    if experts.has_gate:
        x = experts._apply_gate(_linear(experts, "gate_up_proj", x, offs))
    else:
        x = experts.act_fn(_linear(experts, "up_proj", x, offs))
    x = _linear(experts, "down_proj", x, offs)
    if getattr(experts, "has_post_expert_norm", False):
        x = experts._apply_post_expert_norm(x, chosen.clamp(max=count - 1))
        x = x.where(chosen[:, None] < count, 0)

    x = _gather(x, places, order).unflatten(0, shape)
    # Float32 weights would make a float32 copy of every row. The sum is in float32 anyway.
    return (x * top_k_weights.to(x.dtype)[..., None]).sum(1).to(hidden_states.dtype)
