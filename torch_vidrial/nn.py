"""Layers built on the ops."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_vidrial.ops import live_sizes
from torch_vidrial.ops.retention import states
from torch_vidrial.ops.retention.api import (
    power_retention,
    power_retention_state,
    power_retention_step,
)

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

    from torch_vidrial.distributed import ContextParallel

__all__ = ["PowerRetention"]

# In tokens: how long a new layer's heads take to forget all but 1/e.
_SHORTEST_MEMORY, _LONGEST_MEMORY = 32, 8192


def _check_positive(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or isinstance(size, bool):
            raise TypeError(f"{name} must be an int, not {type(size).__name__}")
        if size < 1:
            raise ValueError(f"{name} must be positive, not {size}")


class PowerRetention(nn.Module):
    """Causal Power Retention with its projections, in place of a self-attention layer.

    Each of `key_heads` (by default `heads`) serves a group of query heads. `head_size` is by
    default `width // heads`. With `gate`, each key head learns how much to forget at each token.
    `bias` gives the four projections a bias. States, and a cost linear in length, need `deg=2`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        head_size: int | None = None,
        deg: int = 2,
        gate: bool = True,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        key_heads = heads if key_heads is None else key_heads
        _check_positive(width=width, heads=heads, key_heads=key_heads, deg=deg)
        if head_size is None:
            if width % heads:
                raise ValueError(f"heads ({heads}) must divide width ({width}), or give head_size")
            head_size = width // heads
        _check_positive(head_size=head_size)
        if heads % key_heads:
            raise ValueError(f"key_heads ({key_heads}) must divide heads ({heads})")
        if deg % 2:
            raise ValueError(f"deg must be even, not {deg}")
        self.width, self.heads, self.key_heads = width, heads, key_heads
        self.head_size, self.deg = head_size, deg

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_proj = nn.Linear(width, heads * head_size, bias, **place)
        self.k_proj = nn.Linear(width, key_heads * head_size, bias, **place)
        self.v_proj = nn.Linear(width, key_heads * head_size, bias, **place)
        self.o_proj = nn.Linear(heads * head_size, width, bias, **place)
        self.gate_proj = nn.Linear(width, key_heads, False, **place) if gate else None
        # Not the Linear's own bias, which autocast would round and a model's initialiser zero.
        self.gate_bias = nn.Parameter(torch.empty(key_heads, **place)) if gate else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Spreads the heads' memories evenly on a log scale. The projections reset themselves."""
        if self.gate_bias is not None:
            places = (torch.arange(self.key_heads, device="cpu") + 0.5) / self.key_heads
            memories = _SHORTEST_MEMORY * (_LONGEST_MEMORY / _SHORTEST_MEMORY) ** places
            self.gate_bias.copy_((memories - 1).log())  # its sigmoid is 1 - 1 / memory

    def forward(
        self,
        x: Tensor,
        *,
        rotary: Callable[[Tensor], Tensor] | None = None,
        document_starts: Tensor | None = None,
        initial_state: Tensor | None = None,
        return_final_state: bool = False,
        context: "ContextParallel | None" = None,
    ) -> Any:
        """(batch, length, width) to the same, or to that and the final state.

        `rotary` is applied to q and to k, each (batch, length, its heads, head_size).
        `document_starts` is bool (batch, length): nothing before a True is seen from there on.
        With `context`, `x` holds this rank's tokens of a split sequence.
        """
        result = (power_retention if context is None else context.power_retention)(
            *self._project(x, rotary, document_starts),
            deg=self.deg,
            initial_state=initial_state,
            return_final_state=return_final_state,
        )
        if isinstance(result, tuple):
            return self.o_proj(result[0].flatten(2)), result[1]
        return self.o_proj(result.flatten(2))

    def step(
        self,
        x: Tensor,
        *,
        state: Tensor,
        rotary: Callable[[Tensor], Tensor] | None = None,
        document_starts: Tensor | None = None,
    ) -> Tensor:
        """`forward` for one token, which updates `state` in place. Call it under `no_grad`."""
        self._require_states()
        q, k, v, log_g = self._project(x, rotary, document_starts)
        if x.shape[1] != 1:
            raise ValueError(f"x must hold one token of each sequence, not {x.shape[1]}")
        return self.o_proj(power_retention_step(q, k, v, log_g, state=state).flatten(2))

    def empty_state(self, batch: int) -> Tensor:
        """The state before any token, on the layer's device."""
        self._require_states()
        weight = next(self.parameters())
        state = power_retention_state(batch, self.key_heads, self.head_size, device=weight.device)
        return state.to(states.dtype_for(weight.dtype))

    def extra_repr(self) -> str:
        names = "width", "heads", "key_heads", "head_size", "deg"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _require_states(self) -> None:
        if self.deg != 2:
            raise ValueError(f"a state needs deg=2, but this layer has deg={self.deg}")

    def _project(
        self, x: Tensor, rotary: Callable[[Tensor], Tensor] | None, document_starts: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        if x.dim() != 3 or x.shape[2] != self.width:
            raise ValueError(f"x must be (batch, length, {self.width}), not {tuple(x.shape)}")
        # Under tensor parallelism, a projection may give only this rank's heads.
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(x).unflatten(2, (-1, self.head_size)) for project in projections)
        if q.shape[2] * self.key_heads != k.shape[2] * self.heads:
            raise ValueError(
                f"q_proj gave {q.shape[2]} of {self.heads} heads, but k_proj {k.shape[2]} of "
                f"{self.key_heads}: split them alike"
            )
        if rotary is not None:
            q, k = _rotated(q, rotary), _rotated(k, rotary)
        return q, k, v, self._log_gates(x, k, document_starts)

    def _log_gates(self, x: Tensor, k: Tensor, document_starts: Tensor | None) -> Tensor | None:
        wide, log_g = states.dtype_for(x.dtype), None
        if self.gate_proj is not None and self.gate_bias is not None:
            logits, bias = self.gate_proj(x).to(wide), self.gate_bias.to(wide)
            if _is_dtensor(weight := getattr(self.gate_proj, "weight", None)):
                from torch_vidrial.integrations import tensor_parallel

                log_g = tensor_parallel.log_gates(logits, bias, weight)
            else:
                log_g = F.logsigmoid(logits + bias)
        if document_starts is None:
            return log_g
        _check_document_starts(document_starts, x)
        if log_g is None:
            log_g = torch.zeros_like(k[..., 0], dtype=wide)
        if _is_dtensor(log_g):
            from torch_vidrial.runtime.dtensor.execution import replicated

            document_starts = replicated(document_starts, log_g.device_mesh)
        return log_g.masked_fill(document_starts[..., None], -math.inf)


def _is_dtensor(x: object) -> TypeGuard["DTensor"]:
    """Without importing the class, which is slow."""
    return hasattr(x, "device_mesh")


def _rotated(heads: Tensor, rotary: Callable[[Tensor], Tensor]) -> Tensor:
    if not callable(rotary):
        raise TypeError(f"rotary must be a function of one tensor, not {type(rotary).__name__}")
    rotated = rotary(heads)
    if not isinstance(rotated, Tensor) or rotated.shape != heads.shape:
        raise ValueError(f"rotary must return a tensor of its input's shape, {tuple(heads.shape)}")
    return rotated.to(heads.dtype)  # float32 angles promote it


def _check_document_starts(starts: Tensor, x: Tensor) -> None:
    if not isinstance(starts, Tensor) or starts.dtype != torch.bool:
        found = starts.dtype if isinstance(starts, Tensor) else type(starts).__name__
        raise TypeError(f"document_starts must be a bool tensor, not {found}")
    if starts.shape != x.shape[:2]:
        raise ValueError(f"document_starts must be {tuple(x.shape[:2])}, not {tuple(starts.shape)}")
    live_sizes.check_device("document_starts", starts, "x", x)
