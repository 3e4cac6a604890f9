"""`tv.causal_conv1d` and its decode step."""

from torch import Tensor

from torch_vidrial.ops.causal_conv1d.op import op, update_op


def _as_matrix(weight: Tensor) -> Tensor:
    """`nn.Conv1d` keeps a depthwise weight as (channels, 1, width)."""
    is_of_module = isinstance(weight, Tensor) and weight.dim() == 3 and weight.shape[1] == 1
    return weight.squeeze(1) if is_of_module else weight


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`out[b, c, t] = activation(bias[c] + sum(weight[c, k] * x[b, c, t - (width - 1) + k]))`.

    `x` is (batch, channels, length) in either memory order, which the output keeps. `activation` is
    None, "silu" or "swish". `cu_seqlens` has the offsets of sequences packed into a batch of 1.
    """
    out: Tensor = op(x, _as_matrix(weight), bias, activation, cu_seqlens)
    return out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d` for the next tokens, which it also appends to `conv_state` in place.

    `x` is (batch, channels) or (batch, channels, length), and `conv_state` (batch, channels, width
    - 1 or more). With `cache_seqlens` the state is a circular buffer. `conv_state_indices` picks
    each sequence's row of a larger state, and a negative one marks padding.
    """
    is_one_token = isinstance(x, Tensor) and x.dim() == 2
    out: Tensor = update_op(
        x.unsqueeze(2) if is_one_token else x, conv_state, _as_matrix(weight), bias, activation,
        cache_seqlens, conv_state_indices,
    )  # fmt: skip
    return out.squeeze(2) if is_one_token else out
