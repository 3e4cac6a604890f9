"""The parameters of the causal convolution and of its decode step, and their validation."""

from typing import Annotated, NamedTuple

from torch import Tensor

from torch_vidrial.ops import live_sizes
from torch_vidrial.runtime.roles import Role

ACTIVATIONS = None, "silu", "swish"


class Params(NamedTuple):
    x: Annotated[Tensor, Role("bc-", grad=True, autocast=True)]
    weight: Annotated[Tensor, Role("c-", grad=True, autocast=True)]
    bias: Annotated[Tensor | None, Role("c", grad=True, autocast=True)] = None
    activation: str | None = None
    cu_seqlens: Annotated[Tensor | None, Role("-")] = None


class UpdateParams(NamedTuple):
    x: Annotated[Tensor, Role("-c-", autocast=True)]
    conv_state: Annotated[Tensor, Role("-c-")]
    weight: Annotated[Tensor, Role("c-", autocast=True)]
    bias: Annotated[Tensor | None, Role("c", autocast=True)] = None
    activation: str | None = None
    cache_seqlens: Annotated[Tensor | None, Role("-")] = None
    conv_state_indices: Annotated[Tensor | None, Role("-")] = None


def is_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) < x.stride(2))


def new_like(x: Tensor) -> Tensor:
    """Without gaps, in the memory order of `x`."""
    batch, channels, length = x.shape
    if is_channels_last(x):
        return x.new_empty_strided(x.shape, (length * channels, 1, channels))
    return x.new_empty((batch, channels, length))


def _check_floats(name: str, tensor: Tensor, x: Tensor) -> None:
    live_sizes.check_device(name, tensor, "x", x)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be of a floating-point dtype, not {tensor.dtype}")


def _check_filter(p: Params | UpdateParams) -> None:
    x, weight, bias = p.x, p.weight, p.bias
    _check_floats("x", x, x)
    _check_floats("weight", weight, x)
    if x.dim() != 3:
        raise ValueError(f"x must be (batch, channels, length), not {tuple(x.shape)}")
    if weight.dim() != 2 or weight.shape[0] != x.shape[1] or weight.shape[1] < 1:
        raise ValueError(
            f"x is {tuple(x.shape)}, so weight must be ({x.shape[1]}, width) or "
            f"({x.shape[1]}, 1, width), with a width of 1 or more, not {tuple(weight.shape)}"
        )
    if bias is not None:
        _check_floats("bias", bias, x)
        if bias.dim() != 1 or bias.shape[0] != x.shape[1]:
            raise ValueError(f"bias must be ({x.shape[1]},), not {tuple(bias.shape)}")
        if bias.dtype != weight.dtype:
            raise TypeError(f"bias is {bias.dtype}, but weight is {weight.dtype}")
    if p.activation not in ACTIVATIONS:
        raise ValueError(f'activation must be None, "silu" or "swish", not {p.activation!r}')


def check(p: Params) -> None:
    _check_filter(p)
    if p.cu_seqlens is None:
        return
    live_sizes.check_integers("cu_seqlens", p.cu_seqlens, "x", p.x)
    if p.cu_seqlens.dim() != 1 or p.cu_seqlens.shape[0] < 1:
        raise ValueError(f"cu_seqlens must be (sequences + 1,), not {tuple(p.cu_seqlens.shape)}")
    if p.x.shape[0] != 1:
        raise ValueError(
            f"with cu_seqlens the sequences lie end to end in a batch of 1, not {p.x.shape[0]}"
        )


def check_update(p: UpdateParams) -> None:
    _check_filter(p)
    _check_floats("conv_state", state := p.conv_state, p.x)
    (batch, channels, _), least = p.x.shape, p.weight.shape[1] - 1
    if state.dim() != 3 or state.shape[1] != channels or state.shape[2] < least:
        raise ValueError(
            f"conv_state must be (sequences, {channels}, {least} or more), not {tuple(state.shape)}"
        )
    if p.conv_state_indices is None and state.shape[0] != batch:
        raise ValueError(
            f"x has a batch of {batch}, but conv_state has {state.shape[0]}: "
            "pass conv_state_indices to choose among them"
        )
    steps = zip(state.shape, state.stride(), strict=True)
    if state.numel() and any(step == 0 and size > 1 for size, step in steps):
        raise ValueError("conv_state is updated in place, so it cannot be expanded: clone it")
    for name in "cache_seqlens", "conv_state_indices":
        if (integers := getattr(p, name)) is not None:
            live_sizes.check_integers(name, integers, "x", p.x)
            if integers.dim() != 1 or integers.shape[0] != batch:
                raise ValueError(f"{name} must be ({batch},), not {tuple(integers.shape)}")
