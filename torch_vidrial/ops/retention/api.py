"""`tv.power_retention`, its step and its state."""

from typing import Any

import torch
from torch import Tensor

from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.op import op, step_op


def power_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_g: Tensor | None = None,
    *,
    deg: int = 2,
    chunk_size: int | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """Causal attention with weights `(q[i] . k[j])^deg * exp(log_g[j + 1] + ... + log_g[i])`.

    Tensors are (batch, length, heads, size), and `log_g` is (batch, length, key heads). A gate of
    -inf starts a new document. Returns the output, and with `return_final_state` the state too.
    """
    out, state, *_ = op(q, k, v, log_g, initial_state, deg, chunk_size, bool(return_final_state))
    return (out, state) if return_final_state else out


def power_retention_step(
    q: Tensor, k: Tensor, v: Tensor, log_g: Tensor | None = None, *, state: Tensor
) -> Tensor:
    """`power_retention` for one more token, in constant time. It updates `state` in place."""
    out: Tensor = step_op(q, k, v, log_g, state)
    return out


def power_retention_state(
    batch: int,
    key_heads: int,
    head_size: int,
    value_size: int | None = None,
    *,
    device: torch.device | str | None = None,
) -> Tensor:
    """The state before the first token."""
    value_size = head_size if value_size is None else value_size
    sizes = dict(batch=batch, key_heads=key_heads, head_size=head_size, value_size=value_size)
    for name, size in sizes.items():
        if size < 0:
            raise ValueError(f"{name} cannot be negative, but is {size}")
    return torch.zeros(states.shape(**sizes), dtype=torch.float32, device=device)
