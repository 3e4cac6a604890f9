"""Allocations that expose a kernel's stray and missing writes."""

from typing import Any

import torch

from torch_vidrial._torch_compat import TorchDispatchMode, schema_of
from torch_vidrial.jit.call import span_of

_BAND_BYTES = 1 << 16
_POISON = 0xFF  # a NaN in every floating-point type


class GuardedMemory(TorchDispatchMode):
    """Within it, each new tensor lies between two guard bands, and `torch.empty` holds poison."""

    def __init__(self) -> None:
        super().__init__()
        self._bands: list[torch.Tensor] = []

    def _poisoned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        # Misalignment is part of what a kernel must cope with, so it is kept.
        start = _BAND_BYTES + tensor.storage_offset() * tensor.element_size() % 256
        end = start + span_of(tensor) * tensor.element_size()
        memory = torch.full((end + _BAND_BYTES,), _POISON, dtype=torch.uint8, device=tensor.device)
        self._bands += [memory[:start], memory[end:]]
        return memory[start:end].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A guarded copy with the same strides."""
        copy, flat = self._poisoned_like(tensor), ((span_of(tensor),), (1,))
        copy.as_strided(*flat).copy_(tensor.detach().as_strided(*flat))
        return copy

    def intact(self) -> bool:
        return all(bool((band == _POISON).all()) for band in self._bands)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or schema_of(func).returns[0].alias_info:
            return result
        return self._poisoned_like(result) if "empty" in func.name() else self.copy_of(result)
